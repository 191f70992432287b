// The device's random numbers. They come from a CPU's generator, but not from the one that the host uses.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Generator.h>

namespace sim {

inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

struct Generator final : c10::GeneratorImpl {
  at::Generator inner;

  explicit Generator(at::Generator inner = at::detail::createCPUGenerator())
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), inner(inner) {}

  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t offset) override { inner.set_offset(offset); }
  uint64_t get_offset() const override { return inner.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.get_state().getIntrusivePtr(); }
  Generator* clone_impl() const override { return new Generator(inner.clone()); }
};

// The first one that is made, which device.py does.
inline at::Generator& default_generator = *new at::Generator;

// The CPU's generator behind an operator's argument.
inline at::Generator behind(const c10::IValue& argument) {
  at::Generator given = argument.isNone() ? default_generator : argument.toGenerator();
  TORCH_CHECK(given.device() == kDevice, "Expected a generator of the device, but found one of ", given.device());
  return given.get<Generator>()->inner;
}

}  // namespace sim
