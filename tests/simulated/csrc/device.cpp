// Makes the simulated device torch's PrivateUse1 back end, and gives device.py its functions.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <bit>

#include "operators.h"

namespace sim {

// Stands for another rank's GPU, which is the current one in a script that never sets its own.
constexpr c10::DeviceIndex kElsewhere = 1;
c10::DeviceIndex first_device = 0;
thread_local c10::DeviceIndex current_device = first_device;

// An event is a `Clock` on the heap, or null before it is recorded.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return {type(), current_device}; }
  c10::Device exchangeDevice(c10::Device next) const override {
    c10::Device before = getDevice();
    setDevice(next);
    return before;
  }
  // As since CUDA 12, this makes a context on the device, and the unchecked call does not.
  void setDevice(c10::Device next) const override {
    if (next.index() == kElsewhere) memory.report("A context was made on a device that the model is not on.");
    uncheckedSetDevice(next);
  }
  void uncheckedSetDevice(c10::Device next) const noexcept override { current_device = std::max<int>(next.index(), 0); }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int priority) const override { return stream(new_stream(priority)); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(new_stream()); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(*event);
    *event = new Clock(record_event(on.id()));
    static_cast<Clock*>(*event)->captured = isStreamCapturing(on);
    setDevice(getDevice());  // As up to torch 2.14.
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const c10::Stream& on) const override {
    if (!event) return;
    if (static_cast<Clock*>(event)->captured && capturing) {
      TORCH_CHECK(on.id() || isStreamCapturing(on), "The default stream may not wait for a capture.");
      capturing->streams.insert(on.id());
    } else {
      TORCH_CHECK(!isStreamCapturing(on), "A graph may not wait for work outside it.");
    }
    setDevice(getDevice());
    wait_on_stream(on.id(), *static_cast<Clock*>(event));
  }
  // Older releases of torch do not ask.
  bool isStreamCapturing(const c10::Stream& on) const { return capturing && capturing->streams.contains(on.id()); }
  bool queryEvent(void* event) const override {
    TORCH_CHECK(!capturing, "An event may not be queried while a graph is captured.");
    std::lock_guard lock(state_mutex);
    return !event || host_clock.includes(*static_cast<Clock*>(event));
  }

  void synchronizeEvent(void* event) const override {
    if (!event) return;
    wait_on_host(*static_cast<Clock*>(event));
    std::lock_guard lock(state_mutex);
    event_waits++;
  }
  void synchronizeStream(const c10::Stream& on) const override { wait_on_host(record_event(on.id())); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for_device(); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    record_stream(data, on);
  }
};

// Ordinary memory that counts as pinned, which DDP insists on. As in torch, sizes go up to a power of two.
struct PinnedAllocator final : c10::Allocator {
  static inline std::map<const void*, size_t>& blocks = *new std::map<const void*, size_t>;

  static void release(void* data) {
    std::lock_guard lock(state_mutex);
    blocks.erase(data);
    std::free(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(state_mutex);
    void* data = std::malloc(bytes);
    blocks[data] = bytes ? std::bit_ceil(bytes) : 0;
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(state_mutex);
    return PinnedAllocator::blocks.contains(data);
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    at::Generator made = at::make_generator<Generator>();
    if (!default_generator.defined()) default_generator = made;
    return made;
  }
  // FSDP frees a storage and allocates it again, so no values have to be kept.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(!bytes || !storage.nbytes(), "The simulated device can only grow a storage that is empty.");
    storage.set_data_ptr_noswap(allocator.allocate(bytes));
    storage.set_nbytes(bytes);
  }
};

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Place = std::optional<at::Device>;

Tensor make(c10::IntArrayRef sizes, Dtype dtype, Layout, Place, std::optional<bool>,
            std::optional<at::MemoryFormat> format) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Dtype dtype, Layout, Place, std::optional<bool>) {
  return empty_strided(sizes, strides, c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  return tensor;
}

void record_tensor(Tensor& tensor, c10::Stream stream) { record_stream(tensor.storage().data_ptr(), stream); }

torch::CppFunction any_operator() { return torch::CppFunction::makeFromBoxedFunction<&run_operator>(); }

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(any_operator());
}

// ATen lists the devices on which `.data` can be assigned a tensor with other dispatch keys. CUDA is one.
bool can_assign_data(const Tensor& self, const Tensor& from) {
  return self.layout() == from.layout();
}

// torch 2.9 has no fallback for this key.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1)) {
    library.fallback(torch::CppFunction::makeFallthrough());
  }
}

// The copy heeds these bits itself. ATen would resolve them with another copy, for ever.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("record_stream", record_tensor);
  library.impl("set_.source_Storage_storage_offset", set_storage);

  // Views touch no memory, so ATen's own serve.
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);

  library.impl("_has_compatible_shallow_copy_type", can_assign_data);

  // distopt looks for the fused optimizers by name, and would not find them in the fallback.
  for (const char* name : {"_fused_adam_", "_fused_adam_.tensor_lr", "_fused_adamw_", "_fused_adamw_.tensor_lr",
                           "_fused_sgd_", "_fused_sgd_.tensor_lr", "_fused_adagrad_"}) {
    library.impl(name, any_operator());
  }
  // ATen would ask for a device's own.
  library.impl("convolution", any_operator());
  library.impl("convolution_backward", any_operator());
}

}  // namespace sim

extern "C" {

int64_t sim_host_waits() { return sim::host_waits; }
int64_t sim_event_waits() { return sim::event_waits; }
int64_t sim_reserved_bytes() { return sim::memory.reserved_bytes; }
int64_t sim_allocated_bytes() { return sim::memory.allocated_bytes; }
void sim_empty_cache() { sim::memory.empty_cache(); }
bool sim_starts_a_block(char* data) { return sim::memory.starts_a_block(data); }
void sim_report(const char* problem) { sim::memory.report(problem); }

int64_t sim_pinned_bytes() {
  std::lock_guard lock(sim::state_mutex);
  int64_t total = 0;
  for (auto [data, bytes] : sim::PinnedAllocator::blocks) total += bytes;
  return total;
}

// For this thread, and for those that start later.
void sim_be_elsewhere(bool elsewhere) { sim::current_device = sim::first_device = elsewhere ? sim::kElsewhere : 0; }

sim::Graph* sim_begin_capture() { return sim::capturing = new sim::Graph; }
void sim_end_capture() { sim::capturing = nullptr; }
bool sim_is_capturing() { return sim::capturing; }

void sim_replay(sim::Graph* graph) {
  for (auto& access : graph->accesses) access();
  for (sim::Kernel& kernel : graph->kernels) sim::launch(kernel);
}

// Those since the last call, a line for each.
const char* sim_take_problems() {
  static std::string lines;
  std::lock_guard lock(sim::state_mutex);
  lines.clear();
  for (const std::string& problem : std::exchange(sim::memory.problems, {})) lines += problem + "\n";
  return lines.c_str();
}

void sim_access(char* data, size_t bytes, bool writes, const char* kernel) {
  sim::memory.access(data, bytes, writes, kernel);
}

void sim_launch_collective() { sim::launch({}); }
void sim_finish_collective() { sim::queue.finish_one(); }

void sim_run_until_collective() {
  while (true) {
    try {
      return sim::queue.run_until_collective();
    } catch (const std::exception& error) {
      sim_report(error.what());
      sim::queue.finish_one();
    }
  }
}
}
