from tests import smoke


def test_smoke_on_the_cpu():
    smoke.check(*smoke.plan(gpus=0)[0])
