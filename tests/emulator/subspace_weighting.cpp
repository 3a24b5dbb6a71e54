#include "harness.h"
// The kernels come after the teams.
#include "core/subspace_weighting.h"

using namespace emulator;
using namespace metaopt;

template <class T, class AnyDevice>
Results weigh(AnyDevice& device, TaskTiles tiles, T temperature) {
  std::mt19937 generator(0);
  const int64_t size = tiles.tasks * tiles.subspaces;
  auto support = uniform<T>(generator, size), query = uniform<T>(generator, size);
  const auto upstream = uniform<T>(generator, tiles.tasks);
  if (tiles.subspaces > 1) support[0] = NAN, query[size - 1] = INFINITY;

  std::vector<T> loss(tiles.tasks, NAN), derivatives[3], gradients[3];
  for (int i = 0; i < 3; ++i)
    gradients[i] = derivatives[i] = std::vector<T>(i < 2 ? size : tiles.tasks, NAN);
  const auto of = [](std::vector<T>* own) {
    return WeightingDerivatives<T>{own[0].data(), own[1].data(), own[2].data()};
  };
  const SubspaceWeighting<T> forward{tiles,          device.pitch(tiles.size(), sizeof(T)),
                                     support.data(), query.data(),
                                     &temperature,   0,
                                     loss.data(),    of(derivatives)};
  device.launch(forward, tiles.count(), forward.workspace_size() * sizeof(T));
  const WeightingDerivatives<const T> found{derivatives[0].data(), derivatives[1].data(),
                                            derivatives[2].data()};
  device.launch(SubspaceWeightingBackward<T>{tiles, upstream.data(), 1, found, of(gradients)},
                tiles.count(), 0);

  Results results;
  append(results, loss);
  for (const auto& gradient : gradients) append(results, gradient);
  return results;
}

int main() {
  for (const TaskTiles tiles : {TaskTiles{1, 1}, {32, 4}, {301, 16}, {19, 131}}) {
    for (const double temperature : {0.7, 1e-5}) {
      require_agreement("float64", 1e-10,
                        [&](auto& device) { return weigh<double>(device, tiles, temperature); });
    }
    require_agreement("float32", 1e-5,
                      [&](auto& device) { return weigh<float>(device, tiles, 0.7f); });
  }
}
