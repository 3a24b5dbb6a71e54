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
Results adapt(AnyDevice& device, const Case& c, Goal goal) {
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

  const bool predicts = goal == Goal::kQueryOutputs, per_task = c.per_task || predicts;
  const Examples support{{x.data(), kDType}, y, c.rows};
  const Examples query{support.x, predicts ? Source{} : y, c.rows};
  const InnerLoop loop{goal, {c.loss, true, 1, -100}, 0.5, kSteps, c.batch_rows, 7};
  const int rows = goal == Goal::kInnerGradient ? c.batch_rows : c.rows;
  const MlpLayout layout = lay_out<AnyDevice>(layers, rows, loop.differentiated_steps(), sizeof(T));
  const int points = predicts ? 1 : kPoints;
  const int64_t groups = group_count(device.concurrency(), points, kTasks);
  const int64_t slots = per_task ? kTasks : groups;
  std::vector<T> losses(slots * (predicts ? c.rows * c.widths.back() : 1), NAN);
  std::vector<std::vector<T>> gradients;
  std::vector<T*> destinations;
  for (const auto& tensor : tensors) {
    destinations.push_back(gradients.emplace_back(slots * tensor.size()).data());
  }
  int32_t fault = 0;
  device.launch(MlpAdapt<T>{layout, layers.data(), depth, starts.data(),
                            TaskData{support, query, nullptr, kTasks}, loop, groups, per_task, 1,
                            losses.data(), destinations.data(), &fault},
                points * groups, layout.size * sizeof(T));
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
  for (Goal goal :
       {Goal::kInnerGradient, Goal::kQueryGradient, Goal::kMetaGradient, Goal::kQueryOutputs}) {
    const bool is_thorough = goal == Goal::kInnerGradient || goal == Goal::kMetaGradient;
    for (size_t i = 0; i < (is_thorough ? std::size(cases) : 1); ++i) {
      require_agreement("float64", 1e-12,
                        [&](auto& device) { return adapt<double>(device, cases[i], goal); });
    }
    require_agreement("float32", 1e-4,
                      [&](auto& device) { return adapt<float>(device, cases[3], goal); });
  }

  Case spoiled = cases[1];
  spoiled.has_bad_label = true;
  Device device;
  require(std::isnan(adapt<float>(device, spoiled, Goal::kInnerGradient).front()),
          "a bad label blocks the update");
}
