// Logits that compare each query with the class means of a support set, and their derivative.
#pragma once

#include "core/math.h"

namespace metaopt {

// A team takes one task, and its queries a tile at a time.
template <class T>
struct Prototypes {
  static constexpr int kTile = 32;

  int rows, queries, width, ways;
  int pitch, class_pitch;  // for `width` and for `ways` columns
  bool is_cosine;
  T scale;
  const T* support;       // [tasks, rows, width]
  const int64_t* labels;  // [tasks, rows]; a row whose label is no class joins none
  const T* features;      // [tasks, queries, width]
  // Either the logits are written, or they are given a gradient and the inputs' are written.
  T* logits = nullptr;  // [tasks, queries, ways]
  const T* upstream = nullptr;
  T *by_support = nullptr, *by_features = nullptr;

  int64_t workspace_size() const {
    return (1 + 2 * (int64_t{ways} + kTile)) * pitch + (kTile + 3) * int64_t{class_pitch} + kTile;
  }

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t task, void* workspace) const {
    const Space space = divide(static_cast<T*>(workspace));
    team.transform((1 + 2 * ways) * pitch, [](T& value) { value = 0; }, space.centre);
    average(team, space, task);
    for (int first = 0; first < queries; first += kTile) {
      const int count = smaller(int{kTile}, queries - first);
      const int64_t row = task * queries + first;
      read_tile(team, space, count, features + row * width);
      upstream ? pull_tile(team, space, count, upstream + row * ways, by_features + row * width)
               : score_tile(team, space, count, logits + row * ways);
    }
    if (upstream) pull_support(team, space, task);
  }

 private:
  // A vector's *size* is its squared norm or, for cosines, its inverse norm. Its *pull* is the sum
  // of the vectors that it is compared with, and its *mass* that of their weights in that sum.
  struct Space {
    T* centre;  // subtracting it keeps the digits that expanding a square would cancel
    Matrix<T> means, mean_pulls, tile, tile_pulls, scores;
    T *counts, *mean_sizes, *mean_masses, *tile_sizes;
  };

  METAOPT_DEVICE Space divide(T* free) const {
    const auto take = [&](int count, int stride) {
      free += count * stride;
      return Matrix<T>{free - count * stride, stride};
    };
    return {take(1, pitch).data,       take(ways, pitch),         take(ways, pitch),
            take(kTile, pitch),        take(kTile, pitch),        take(kTile, class_pitch),
            take(1, class_pitch).data, take(1, class_pitch).data, take(1, class_pitch).data,
            take(1, kTile).data};
  }

  METAOPT_DEVICE bool is_class(int64_t label) const { return label >= 0 && label < ways; }

  template <class Team>
  METAOPT_DEVICE void measure(const Team& team, int count, Matrix<T> vectors, T* sizes) const {
    team.for_each_row(count, [&](int row, const auto& lanes) {
      const T* vector = &vectors(row, 0);
      const T square = lanes.dot(width, vector, vector);
      const T size = !is_cosine ? square : square < T(1e-24) ? T(0) : 1 / math::sqrt(square);
      lanes.once([&] { sizes[row] = size; });
    });
  }

  template <class Team>
  METAOPT_DEVICE void average(const Team& team, const Space& space, int64_t task) const {
    using V = typename Team::template Pack<T>;
    const int64_t* own = labels + task * rows;
    team.for_each(ways, [&](int label) {
      int count = 0;
      for (int row = 0; row < rows; ++row) count += own[row] == label;
      space.counts[label] = static_cast<T>(count);
      space.mean_masses[label] = 0;
    });
    team.template for_each_pack<T>(1, width, [&](int, auto columns) {
      const auto padded = columns.padded();
      V total{};
      T members = 0;
      for (int row = 0; row < rows; ++row) {
        if (!is_class(own[row])) continue;
        const V values = columns.load(support + (task * rows + row) * width);
        total += values;
        members += 1;
        T* sum = &space.means(static_cast<int>(own[row]), 0);
        padded.store(sum, padded.load(sum) + values);
      }
      const V centre = total * (is_cosine ? T(0) : 1 / math::at_least(members, T(1)));
      padded.store(space.centre, centre);
      for (int label = 0; label < ways; ++label) {
        T* mean = &space.means(label, 0);
        padded.store(mean, padded.load(mean) / math::at_least(space.counts[label], T(1)) - centre);
      }
    });
    measure(team, ways, space.means, space.mean_sizes);
  }

  template <class Team>
  METAOPT_DEVICE void read_tile(const Team& team, const Space& space, int count,
                                const T* source) const {
    team.template for_each_pack<T>(count, width, [&](int row, auto columns) {
      const auto padded = columns.padded();
      padded.store(&space.tile(row, 0),
                   columns.load(source + row * width) - padded.load(space.centre));
    });
    measure(team, count, space.tile, space.tile_sizes);
  }

  // A logit's derivative by the inner product of its query and mean.
  METAOPT_DEVICE T slope(const Space& space, int row, int label) const {
    return scale * (is_cosine ? space.tile_sizes[row] * space.mean_sizes[label] : T(2));
  }

  template <class Team>
  METAOPT_DEVICE void score_tile(const Team& team, const Space& space, int count, T* out) const {
    team.matmul(Product<T>{count, ways, width, space.tile, space.means.transposed(), space.scores});
    team.for_each(count, ways, [&](int row, int label) {
      const T squares = is_cosine ? T(0) : space.tile_sizes[row] + space.mean_sizes[label];
      const T logit = slope(space, row, label) * (space.scores(row, label) - squares / 2);
      out[row * ways + label] = space.counts[label] > 0 ? logit : T(-INFINITY);
    });
  }

  // Turns each vector's pull into its gradient, by taking away a multiple of the vector.
  template <class Team, class Mass>
  METAOPT_DEVICE void settle(const Team& team, int count, Matrix<T> vectors, Matrix<T> pulls,
                             const T* sizes, const Mass& mass) const {
    using V = typename Team::template Pack<T>;
    team.for_each_row(count, [&](int row, const auto& lanes) {
      const T* vector = &vectors(row, 0);
      T* pull = &pulls(row, 0);
      const T along = is_cosine ? lanes.dot(width, static_cast<const T*>(pull), vector) *
                                      sizes[row] * sizes[row]
                                : mass(row);
      lanes.map_packs(width, [=](V own, V& result) { result -= along * own; }, vector, pull);
    });
  }

  template <class Team>
  METAOPT_DEVICE void pull_tile(const Team& team, const Space& space, int count, const T* given,
                                T* out) const {
    const Matrix<T> weights = space.scores;
    team.for_each(count, ways, [&](int row, int label) {
      const T weight = given[row * ways + label] * slope(space, row, label);
      weights(row, label) = space.counts[label] > 0 ? weight : T(0);
    });
    team.for_each(ways, [&](int label) {
      for (int row = 0; row < count; ++row) space.mean_masses[label] += weights(row, label);
    });
    team.matmul(Product<T>{ways, width, count, weights.transposed(), space.tile, space.mean_pulls,
                           space.mean_pulls});
    team.matmul(Product<T>{count, width, ways, weights, space.means, space.tile_pulls});
    settle(team, count, space.tile, space.tile_pulls, space.tile_sizes, [&](int row) {
      T mass = 0;
      for (int label = 0; label < ways; ++label) mass += weights(row, label);
      return mass;
    });
    team.template for_each_pack<T>(count, width, [&](int row, auto columns) {
      columns.store(out + row * width, columns.padded().load(&space.tile_pulls(row, 0)));
    });
  }

  template <class Team>
  METAOPT_DEVICE void pull_support(const Team& team, const Space& space, int64_t task) const {
    using V = typename Team::template Pack<T>;
    settle(team, ways, space.means, space.mean_pulls, space.mean_sizes,
           [&](int label) { return space.mean_masses[label]; });
    team.template for_each_pack<T>(rows, width, [&](int row, auto columns) {
      const int64_t label = labels[task * rows + row];
      V gradient{};
      if (is_class(label)) {
        gradient = columns.padded().load(&space.mean_pulls(static_cast<int>(label), 0)) /
                   space.counts[label];
      }
      columns.store(by_support + (task * rows + row) * width, gradient);
    });
  }
};

}  // namespace metaopt
