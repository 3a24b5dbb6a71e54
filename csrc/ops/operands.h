// Presents the tensors of an element-wise rule as flat arrays in one order.
#pragma once

#include <algorithm>
#include <utility>

#include "core/multi_tensor.h"
#include "ops/checks.h"

namespace metaopt::ops {

// Whether the elements fill one range of memory, each place once, in some order of the dimensions.
inline bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) dimensions.emplace_back(strides[d], sizes[d]);
  }
  std::sort(dimensions.begin(), dimensions.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : dimensions) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

// A copy that autograd does not see, so that a parameter can be its destination.
inline void copy_values(Tensor& destination, const Tensor& source) {
  struct NoGrad {
    const bool was_enabled = aoti_torch_grad_mode_is_enabled();
    NoGrad() { aoti_torch_grad_mode_set_enabled(false); }
    ~NoGrad() { aoti_torch_grad_mode_set_enabled(was_enabled); }
  } no_grad;
  torch::stable::copy_(destination, source);
}

// Operands that share their leader's layout, channels-last included, are used in place. Any other
// is copied into that layout, and copied back by finish() if the rule writes it.
class Operands {
 public:
  explicit Operands(const Tensors& leaders) : leaders_(leaders) {
    STD_TORCH_CHECK(!leaders.empty(), "the list of tensors is empty");
  }

  const Tensor& resident() const { return leaders_.front(); }

  // Moves on to the i-th tensor of every list.
  TensorEntry select(size_t i) {
    index_ = i;
    layout_ = is_dense(leaders_[i]) ? leaders_[i] : torch::stable::empty_like(leaders_[i]);
    sizes_ = layout_->sizes();
    strides_ = layout_->strides();
    stored_ = leaders_[i].scalar_type();
    return {leaders_[i].numel(), floating_dtype(leaders_[i], "tensors"), 0};
  }

  const Tensor& pick(const Tensors& list, const char* name) const {
    STD_TORCH_CHECK(list.size() == leaders_.size(), name, " has ", list.size(), " tensors, not ",
                    leaders_.size());
    return list[index_];
  }

  const void* read(const Tensors& list, const char* name) {
    return stage(list, stored_, false, name).const_data_ptr();
  }
  void* write(const Tensors& list, const char* name) {
    return stage(list, stored_, true, name).mutable_data_ptr();
  }
  void* write_state(const Tensors& list, const char* name) {
    return stage(list, compute_type(stored_), true, name).mutable_data_ptr();
  }

  template <class T>
  T* scalar(const Tensors& list, const char* name) const {
    return scalar_pointer<T>(pick(list, name), resident(), name);
  }

  void finish() {
    for (Staged& staged : staged_) {
      if (staged.is_written) copy_values(staged.original, staged.copy);
    }
  }

 private:
  struct Staged {
    Tensor original, copy;
    bool is_written;
  };

  const Tensor& stage(const Tensors& list, ScalarType dtype, bool is_written, const char* name) {
    const Tensor& tensor = pick(list, name);
    check_device(tensor, resident(), name);
    check_dtype(tensor, dtype, name);
    const auto strides = tensor.strides();
    STD_TORCH_CHECK(tensor.sizes().equals(sizes_), name, "[", index_, "] has the wrong shape");
    bool matches = true;
    for (size_t d = 0; d < sizes_.size(); ++d) {
      if (sizes_[d] <= 1) continue;
      matches &= strides[d] == strides_[d];
      STD_TORCH_CHECK(!is_written || strides[d] != 0 || tensor.numel() == 0, name, "[", index_,
                      "] is expanded, so it cannot be written");
    }
    if (matches) return tensor;
    Tensor copy = torch::stable::to(torch::stable::empty_like(*layout_), dtype);
    copy_values(copy, tensor);
    staged_.push_back({tensor, copy, is_written});
    return staged_.back().copy;
  }

  const Tensors& leaders_;
  size_t index_ = 0;
  std::optional<Tensor> layout_;
  torch::headeronly::IntHeaderOnlyArrayRef sizes_, strides_;
  ScalarType stored_ = ScalarType::Float;
  std::vector<Staged> staged_;
};

}  // namespace metaopt::ops
