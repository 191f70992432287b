// Tensors on the device, and their operators: each is the CPU's, run on the same memory.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>

#include "generator.h"
#include "memory.h"

namespace sim {

using at::Tensor;
using torch::jit::Stack;

struct Allocator final : c10::Allocator {
  static void release(void* data) { memory.release(static_cast<char*>(data)); }

  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, kDevice};
    char* data = memory.allocate(bytes);
    return {data, data, &release, kDevice};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    launch([=] { std::memcpy(target, source, bytes); });
  }
};
inline Allocator allocator;

// As on CUDA, nothing happens for memory that the allocator does not own, such as that of a graph.
inline void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (data && data.get_deleter() == &Allocator::release) {
    memory.record_stream(static_cast<char*>(data.get()), stream.id());
  }
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype);
}

inline const Tensor& resize(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> = {}) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const c10::Storage& storage = tensor.storage();
  if (size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize(); bytes > storage.nbytes()) {
    TORCH_CHECK(!storage.nbytes(), "The simulated device can only grow a tensor that is empty.");
    storage.set_data_ptr_noswap(allocator.allocate(bytes));
    storage.set_nbytes(bytes);
  }
  return tensor;
}

// The same memory as a CPU tensor. As with a real kernel, that does not keep it from being reused.
inline Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (!tensor.numel()) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

inline void note_access(const Tensor& tensor, bool writes, const std::string& kernel) {
  if (tensor.is_cpu() || !tensor.numel()) return;
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  memory.access(static_cast<char*>(tensor.data_ptr()), bytes, writes, kernel);
}

inline Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  // For CUDA, ATen skips a copy between two views of the same elements.
  if (target.is_alias_of(source) && target.storage_offset() == source.storage_offset() &&
      target.sizes() == source.sizes() && target.strides() == source.strides() && target.dtype() == source.dtype() &&
      target.is_conj() == source.is_conj() && target.is_neg() == source.is_neg()) {
    return target;
  }
  note_access(source, false, "copy_");
  note_access(target, true, "copy_");
  // From memory that is not pinned, CUDA takes the values before it returns.
  Tensor from = source.is_cpu() && !source.is_pinned() ? source.clone() : on_host(source), to = on_host(target);
  launch([from, to] { to.variable_data().copy_(from); });
  if (source.is_cpu() != target.is_cpu() && !non_blocking) wait_on_host(record_event(current_stream));
  return target;
}

// An operator's argument or result, with `change` applied to each tensor in it.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value.isDevice() ? c10::Device(c10::kCPU) : value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

template <typename Change>
Stack map_tensors(const Stack& values, Change change) {
  Stack changed;
  for (const c10::IValue& value : values) changed.push_back(map_tensors(value, change));
  return changed;
}

inline Stack call_on_cpu(const c10::OperatorHandle& op, Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

// Operators whose value or shape the host needs, for which it waits.
inline const std::set<std::string> kReadBack = {
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",
    "aten::masked_select",       "aten::_unique2", "aten::bincount",
};

// The results of an operator, with memory for their values. `fresh` gets those that are not arguments.
inline Stack make_results(const c10::OperatorHandle& op, const Stack& arguments, std::vector<Tensor>& fresh) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.returns().empty()) return {};
  // A trial gives the shapes. The real arguments may not have their values yet.
  bool reads_back = kReadBack.contains(schema.name());
  if (reads_back) wait_on_host(record_event(current_stream));
  Stack trial = map_tensors(arguments, [&](const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    return reads_back ? on_host(tensor) : at::zeros_like(on_host(tensor));
  });
  for (c10::IValue& value : trial) {
    if (value.isGenerator()) value = value.toGenerator().clone();
  }
  Stack results = call_on_cpu(op, trial);
  for (size_t index = 0; index < results.size(); index++) {
    const c10::AliasInfo* alias = schema.returns()[index].alias_info();
    if (!alias) {
      results[index] = map_tensors(results[index], [&](const Tensor& trial) {
        return fresh.emplace_back(empty_strided(trial.sizes(), trial.strides(), trial.scalar_type()));
      });
      continue;
    }
    TORCH_CHECK(alias->isWrite(), schema.name(), " is a view. Register ATen's own in device.cpp.");
    auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return argument.alias_info() && *argument.alias_info() == *alias;
    });
    results[index] = resize(arguments[same - schema.arguments().begin()].toTensor(), results[index].toTensor().sizes());
  }
  return results;
}

inline void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size()), on_cpu;
  std::vector<Tensor> fresh;
  std::optional<int> generator = schema.argumentIndexWithName("generator");
  if (generator) arguments[*generator] = behind(arguments[*generator]);
  for (c10::IValue& result : make_results(op, arguments, fresh)) stack->push_back(std::move(result));

  for (size_t index = 0; index < arguments.size(); index++) {
    const c10::Argument& argument = schema.arguments()[index];
    on_cpu.push_back(map_tensors(arguments[index], [&](const Tensor& tensor) {
      note_access(tensor, argument.alias_info() && argument.alias_info()->isWrite(), schema.name());
      if (!tensor.is_cpu()) return on_host(tensor);
      TORCH_CHECK(!tensor.dim() || argument.name() == "indices", schema.name(), " got tensors on two devices.");
      Tensor value = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) value.unsafeGetTensorImpl()->set_wrapped_number(true);
      return value;
    }));
  }
  for (Tensor& tensor : fresh) {
    note_access(tensor, true, schema.name());
    tensor = on_host(tensor);
  }
  // The host may set a generator's state as soon as it goes on.
  if (generator) queue.wait_for(queue.last_ticket());
  launch([op, on_cpu, fresh] {
    Stack results = call_on_cpu(op, on_cpu);
    auto target = fresh.begin();
    for (size_t index = 0; index < results.size(); index++) {
      if (op.schema().returns()[index].alias_info()) continue;
      map_tensors(results[index], [&](const Tensor& result) { return (target++)->copy_(result); });
    }
  });
}

}  // namespace sim
