#include "harness.h"
// The kernels come after the teams.
#include "core/mlp_adapt.h"

using namespace emulator;
using namespace metaopt;

struct Case {
  std::vector<int> widths;
  Activation activation;
  LossKind loss;
  int rows, batch_rows;
  bool per_task, has_bias, is_first_frozen;
  bool has_bad_label = false;
};

template <class T, class AnyDevice>
Results adapt(AnyDevice& device, const Case& c) {
  constexpr int kPoints = 2, kTasks = 3, kSteps = 2;
  constexpr DType kDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  const int depth = c.widths.size() - 1;
  std::mt19937 generator(0);

  std::vector<Layer> layers;
  for (int i = 0; i < depth; ++i) {
    const Activation last =
        c.loss == LossKind::kBinary ? Activation::kSigmoid : Activation::kIdentity;
    Layer layer{c.widths[i], c.widths[i + 1], i + 1 < depth ? c.activation : last,
                0.1,         i % 2 == 1,      c.has_bias};
    layer.weight.adapts = i > 0 || !c.is_first_frozen;
    layer.bias.adapts = layer.weight.adapts && c.has_bias;
    layer.weight.rate = layer.bias.rate = 0.05;
    layers.push_back(layer);
  }
  std::vector<std::vector<T>> tensors;
  std::vector<Source> starts;
  for (int point = 0; point < kPoints; ++point) {
    for (const Layer& layer : layers) {
      for (int size : {layer.inputs * layer.outputs, layer.outputs}) {
        tensors.push_back(uniform<T>(generator, size, -0.5, 0.5));
        starts.push_back({tensors.back().data(), kDType});
      }
    }
  }
  const auto x = uniform<T>(generator, kTasks * c.rows * c.widths.front());
  const auto targets = uniform<T>(generator, kTasks * c.rows * c.widths.back(), 0, 1);
  auto labels = uniform<int64_t>(generator, kTasks * c.rows, 0, c.widths.back());
  labels[1] = c.has_bad_label ? c.widths.back() : -100;
  const Source y = c.loss == LossKind::kCrossEntropy ? Source{labels.data(), DType::kInt64}
                                                     : Source{targets.data(), kDType};

  const MlpLayout layout = lay_out<AnyDevice>(layers, c.batch_rows, sizeof(T));
  const int64_t groups = group_count(device.concurrency(), kPoints, kTasks);
  const int64_t slots = c.per_task ? kTasks : groups;
  std::vector<T> losses(slots, NAN);
  std::vector<std::vector<T>> gradients;
  std::vector<T*> destinations;
  for (const auto& tensor : tensors) {
    destinations.push_back(gradients.emplace_back(slots * tensor.size()).data());
  }
  int32_t fault = 0;
  device.launch(MlpAdapt<T>{layout, layers.data(), depth, starts.data(),
                            SupportSets{{x.data(), kDType}, y, nullptr, kTasks, c.rows},
                            Loss{c.loss, true, 1, -100}, kSteps, 7, groups, c.per_task, 1,
                            losses.data(), destinations.data(), &fault},
                kPoints * groups, layout.size * sizeof(T));
  require(fault == c.has_bad_label, "the fault flag");

  std::vector<SumGroups::Entry> sums;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t size = tensors[i].size();
    sums.push_back({{size, kDType, 0}, tensors[i].data(), gradients[i].data()});
  }
  apply_rule(device, SumGroups{slots}, sums);
  Results results;
  for (const auto& values : gradients) append(results, values);
  for (const auto& values : tensors) append(results, values);
  append(results, losses);
  return results;
}

int main() {
  const Case cases[] = {
      {{1, 40, 40, 1}, Activation::kRelu, LossKind::kSquaredError, 10, 10, false, true, false},
      {{70, 5}, Activation::kIdentity, LossKind::kCrossEntropy, 67, 67, true, true, false},
      {{3, 17, 4}, Activation::kTanh, LossKind::kCrossEntropy, 9, 4, false, false, false},
      {{5, 1, 9, 2}, Activation::kGelu, LossKind::kBinaryWithLogits, 6, 3, true, true, true},
      {{2, 6, 1}, Activation::kSilu, LossKind::kBinary, 1, 1, false, true, false},
      {{4, 9, 3}, Activation::kLeakyRelu, LossKind::kSquaredError, 5, 2, false, true, false},
      {{4, 9, 3}, Activation::kGeluTanh, LossKind::kSquaredError, 5, 5, true, false, true},
  };
  for (const Case& c : cases) {
    require_agreement("float64", 1e-12, [&](auto& device) { return adapt<double>(device, c); });
  }
  for (const Case& c : {cases[0], cases[2], cases[3]}) {
    require_agreement("float32", 1e-4, [&](auto& device) { return adapt<float>(device, c); });
  }

  Case spoiled = cases[1];
  spoiled.has_bad_label = true;
  Device device;
  require(std::isnan(adapt<float>(device, spoiled).front()), "a bad label blocks the update");
}
