// What a CPU build of torch lacks before it accepts the device type "cuda": a device guard, hooks and an allocator.
// All kernels are in kernels.py.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

namespace {
using namespace c10;
constexpr DeviceIndex kDevices = 4;
thread_local DeviceIndex current = 0;  // as in CUDA, each new thread starts on device 0
thread_local StreamId streams[kDevices] = {};
std::atomic<StreamId> last_stream = 0;

Device resolved(Device d) { return d.has_index() ? d : Device(kCUDA, current); }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device d) const noexcept override { current = resolved(d).index(); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    return setDevice(d), old;
  }
  Stream getStream(Device d) const override { return Stream(Stream::UNSAFE, resolved(d), streams[resolved(d).index()]); }
  Stream getDefaultStream(Device d) const override { return Stream(Stream::DEFAULT, resolved(d)); }
  Stream getNewStream(Device d, int) const override { return Stream(Stream::UNSAFE, resolved(d), ++last_stream); }
  Stream exchangeStream(Stream s) const override {
    return Stream(Stream::UNSAFE, s.device(), std::exchange(streams[s.device_index()], s.id()));
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

// Host memory under the label of a device.
struct Memory : Allocator {
  DeviceIndex index = 0;
  DataPtr allocate(size_t bytes) override {
    auto data = GetCPUAllocator()->allocate(bytes);
    return data.unsafe_set_device(Device(kCUDA, index)), std::move(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} memory[kDevices];

// The same memory as a tensor on another device.
at::Tensor relabel(const at::Tensor& t, Device device) {
  auto* owner = new Storage(t.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete static_cast<Storage*>(p); }, device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &memory[device.index()];
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), allocator, /*resizable=*/true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, t.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  result._set_conj(t.is_conj());
  result._set_neg(t.is_neg());
  return result;
}
}  // namespace

TORCH_LIBRARY(simulated_gpu, library) {
  for (DeviceIndex index = 0; index < kDevices; ++index) memory[index].index = index;
  impl::registerDeviceGuard(kCUDA, new Guard);
  // Torch has made its hooks by now, and keeps them for good. Neither class has data.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  library.def("relabel", relabel);
  library.def("current_device", []() -> int64_t { return current; });
  library.def("exchange_device", [](int64_t index) -> int64_t {
    return index < 0 ? -1 : Guard().exchangeDevice(Device(kCUDA, index)).index();
  });
}
