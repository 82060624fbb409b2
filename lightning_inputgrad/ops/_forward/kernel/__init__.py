"""The compiled back end for small networks on a CPU. It runs a whole network on one tile of points at a time.

``lowering`` flattens a recorded program. ``plan`` turns that into a list of simple ``operations``, by running the
forward engine's own formulas on ``symbols``. ``tiles.cpp`` carries those out, and knows nothing of derivatives.
``library`` compiles it once, and ``backend`` calls it.
"""
