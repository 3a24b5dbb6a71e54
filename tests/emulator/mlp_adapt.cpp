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

// What is asked of the kernel. With a body, the first layer is meta-learned but does not adapt, and
// the inputs get gradients.
struct Variant {
  Goal goal;
  StepKind kind = StepKind::kPlain;
  bool has_body = false, has_safeguard = false;
};

template <class T, class AnyDevice>
Results adapt(AnyDevice& device, const Case& c, Variant variant) {
  const auto [goal, kind, has_body, has_safeguard] = variant;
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
    layer.weight.adapts = i > 0 || !(c.is_first_frozen || (has_body && depth > 1));
    layer.weight.stays = has_body && !layer.weight.adapts && !c.is_first_frozen;
    layer.bias.stays = layer.weight.stays && c.has_bias;
    layer.bias.adapts = layer.weight.adapts && c.has_bias;
    layer.weight.rate = layer.bias.rate = 0.05;
    layers.push_back(layer);
  }
  std::vector<std::vector<T>> tensors;
  std::vector<Source> starts;
  for (int copy = 0; copy < 2 * kPoints; ++copy) {  // each point's weights, then their factors
    for (const Layer& layer : layers) {
      for (int size : {layer.inputs * layer.outputs, layer.outputs}) {
        tensors.push_back(uniform<T>(generator, size, -0.5, 0.5));
        const bool is_read = copy % 2 == 0 || kind == StepKind::kScaled || kind == StepKind::kMixed;
        starts.push_back({is_read ? tensors.back().data() : nullptr, kDType});
      }
    }
  }
  const auto x = uniform<T>(generator, kTasks * c.rows * c.widths.front());
  const auto targets = uniform<T>(generator, kTasks * c.rows * c.widths.back(), 0, 1);
  auto labels = uniform<int64_t>(generator, kTasks * c.rows, 0, c.widths.back());
  labels[1] = c.has_bad_label ? c.widths.back() : -100;
  const Source y = c.loss == LossKind::kCrossEntropy ? Source{labels.data(), DType::kInt64}
                                                     : Source{targets.data(), kDType};

  const bool predicts = goal == Goal::kQueryOutputs, per_task = c.per_task || predicts || has_body;
  const Examples support{{x.data(), kDType}, y, c.rows};
  const Examples query{support.x, predicts ? Source{} : y, c.rows};
  const Aim aim{goal, 0.5, 2};
  const InnerLoop loop{{c.loss, true, 1, -100},
                       kSteps,
                       c.batch_rows,
                       7,
                       aim.pulls_back(),
                       kind,
                       kind == StepKind::kPulled ? 4 : 0.5,
                       has_safeguard};
  const TaskData tasks{support, aim.reads_queries() ? query : Examples{}, nullptr, kTasks};
  const MlpLayout layout = lay_out<AnyDevice>(layers, aim, loop, tasks, has_body, sizeof(T));
  std::vector<T> by_support(has_body ? x.size() : 0, NAN);
  std::vector<T> by_queries(aim.reads_queries() ? by_support.size() : 0, NAN);
  const int points = predicts ? 1 : kPoints;
  const int64_t groups = group_count(device.concurrency(), points, kTasks);
  const int64_t slots = per_task ? kTasks : groups;
  std::vector<T> losses(slots * (predicts ? c.rows * c.widths.back() : 1), NAN);
  std::vector<std::vector<T>> gradients;
  std::vector<T*> destinations;
  for (const auto& tensor : tensors) {
    destinations.push_back(gradients.emplace_back(slots * tensor.size()).data());
  }
  std::vector<std::vector<T>> matrices;  // each of Meta-Curvature's, and then its gradients
  std::vector<Source> modes;
  std::vector<T*> mode_gradients;
  for (int i = 0; kind == StepKind::kModes && i < points * depth * 4; ++i) {
    const Layer& layer = layers[i / 4 % depth];
    const Block& block = i % 4 < 2 ? layer.weight : layer.bias;
    const int size = i % 2 ? block.cols : block.rows;
    modes.push_back({matrices.emplace_back(uniform<T>(generator, size * size)).data(), kDType});
    mode_gradients.push_back(matrices.emplace_back(slots * size * size).data());
  }
  int32_t fault = 0;
  device.launch(
      MlpAdapt<T>{layout, layers.data(), depth, starts.data(), tasks, loop, aim, groups, per_task,
                  1, losses.data(), destinations.data(), &fault, by_support.data(),
                  by_queries.data(), modes.data(), mode_gradients.data()},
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
  for (const auto& values : matrices) append(results, values);
  for (const auto& values : tensors) append(results, values);
  for (const auto& values : {losses, by_support, by_queries}) append(results, values);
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
                        [&](auto& device) { return adapt<double>(device, cases[i], {goal}); });
    }
    require_agreement("float32", 1e-4,
                      [&](auto& device) { return adapt<float>(device, cases[3], {goal}); });
  }

  const Variant variants[] = {
      {Goal::kAdaptedWeights, StepKind::kScaled},
      {Goal::kMetaGradient, StepKind::kScaled, true},
      {Goal::kMetaGradient, StepKind::kPlain, true},
      {Goal::kMetaGradient, StepKind::kModes},
      {Goal::kInnerGradient, StepKind::kPlain, true},
      {Goal::kInnerGradient, StepKind::kMixed},
      {Goal::kPull, StepKind::kPulled},
      {Goal::kImplicitGradient, StepKind::kPulled},
      {Goal::kMatchWeights},
      {Goal::kMatchOutputs, StepKind::kPlain, true},
      {Goal::kQueryOutputs, StepKind::kScaled, false, true},
  };
  for (Variant variant : variants) {
    require_agreement("a variant", 1e-11,
                      [&](auto& device) { return adapt<double>(device, cases[2], variant); });
  }

  Case spoiled = cases[1];
  spoiled.has_bad_label = true;
  Device device;
  require(std::isnan(adapt<float>(device, spoiled, {Goal::kInnerGradient}).front()),
          "a bad label blocks the update");
}
