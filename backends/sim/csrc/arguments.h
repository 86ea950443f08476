// Reading an operator's schema and boxed arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "block.h"

namespace sim {

inline bool changes_only_metadata(const c10::FunctionSchema& schema) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  const std::string& name = schema.name();
  return std::ranges::any_of(schema.returns(), is_view) || name == "aten::set_" ||
         name == "aten::resize_" || name == "aten::is_set_to";
}

inline Access access_to(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias && alias->isWrite() ? Access::kWrite : Access::kRead;
}

inline bool is_list_of_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!is_list_of_tensors(value)) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

template <typename Visit>
void for_each_argument(const c10::FunctionSchema& schema, c10::ArrayRef<const c10::IValue> values,
                       const Visit& visit) {
  for (size_t i = 0; i < std::min(values.size(), schema.arguments().size()); ++i) {
    const Access access = access_to(schema.arguments()[i]);
    for_each_tensor(values[i], [&](const at::Tensor& tensor) { visit(tensor, access); });
  }
}

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

}  // namespace sim
