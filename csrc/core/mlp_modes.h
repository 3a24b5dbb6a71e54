// Meta-Curvature's steps: a block's gradient G becomes R G C', for learned square matrices R and C.
#pragma once

#include "core/mlp.h"

namespace metaopt {

// The caller lists two matrices for each block, R and then C. A bias has no R, which then is 1.
// layout.factors and layout.factor_total serve as scratch.
template <class Team, class T>
struct Modes {
  using V = typename Team::template Pack<T>;

  const Mlp<Team, T>& mlp;

  METAOPT_OUTLINED METAOPT_DEVICE void read(const Source* sources) const {
    for_each_matrix(mlp.layout.modes, [&](Matrix<T> matrix, int size, int index) {
      if (!sources[index].data) return mlp.team.once([&] { matrix(0, 0) = 1; });
      sources[index].visit([&](const auto* values) {
        mlp.team.for_each(size, size, [&](int row, int col) {
          matrix(row, col) = static_cast<T>(values[row * size + col]);
        });
      });
    });
  }

  // Like Mlp::flush, for the matrices' summed gradients.
  METAOPT_OUTLINED METAOPT_DEVICE void flush(T* const* tensors, int64_t slot, T scale) const {
    for_each_matrix(mlp.layout.mode_totals, [&](Matrix<T> total, int size, int index) {
      if (!tensors[index]) return;
      T* gradient = tensors[index] + slot * size * size;
      mlp.team.for_each(size, size, [&](int row, int col) {
        gradient[row * size + col] = scale * total(row, col);
      });
    });
    const int size = mlp.layout.mode_totals - mlp.layout.modes;
    mlp.team.map_packs(size, [](V& total) { total = V{}; }, mlp.writing(mlp.layout.mode_totals));
  }

  // Transforms layout.gradient in place.
  METAOPT_OUTLINED METAOPT_DEVICE void apply() const {
    for_each_adapting([&](const Block& block, int) {
      const Matrix<T> gradient = in(mlp.layout.gradient, block),
                      half = in(mlp.layout.factors, block);
      multiply(block, block.cols, gradient, of_cols(mlp.layout.modes, block).transposed(), half);
      multiply(block, block.rows, of_rows(mlp.layout.modes, block), half, gradient);
    });
  }

  // With W = -rate layout.vector, sets layout.direction to R' W C.
  METAOPT_OUTLINED METAOPT_DEVICE void apply_adjoint() const {
    const MlpLayout& layout = mlp.layout;
    mlp.map_adapting([](T rate, V vector, V& scaled) { scaled = -rate * vector; },
                     mlp.reading(layout.vector), mlp.writing(layout.factor_total));
    for_each_adapting([&](const Block& block, int) {
      const Matrix<T> half = in(layout.factors, block);
      multiply(block, block.cols, in(layout.factor_total, block), of_cols(layout.modes, block),
               half);
      multiply(block, block.rows, of_rows(layout.modes, block).transposed(), half,
               in(layout.direction, block));
    });
  }

  // After apply_adjoint(), and with G in layout.gradient: R's gradient gains W C G', and C's W' R
  // G.
  METAOPT_OUTLINED METAOPT_DEVICE void differentiate() const {
    const MlpLayout& layout = mlp.layout;
    for_each_adapting([&](const Block& block, int) {
      const Matrix<T> gradient = in(layout.gradient, block), half = in(layout.factors, block);
      const Matrix<T> by_rows = of_rows(layout.mode_totals, block),
                      by_cols = of_cols(layout.mode_totals, block);
      mlp.team.matmul(Product<T>{block.rows, block.rows, block.cols, half, gradient.transposed(),
                                 by_rows, by_rows});
      multiply(block, block.rows, of_rows(layout.modes, block), gradient, half);
      mlp.team.matmul(Product<T>{block.cols, block.cols, block.rows,
                                 in(layout.factor_total, block).transposed(), half, by_cols,
                                 by_cols});
    });
  }

 private:
  METAOPT_DEVICE Matrix<T> in(int copy, const Block& block) const {
    return mlp.matrix(copy + block.offset, block.pitch);
  }
  METAOPT_DEVICE Matrix<T> of_rows(int base, const Block& block) const {
    return mlp.matrix(base + block.row_modes, block.row_pitch);
  }
  METAOPT_DEVICE Matrix<T> of_cols(int base, const Block& block) const {
    return mlp.matrix(base + block.col_modes, block.pitch);
  }

  // A product of the block's shape.
  METAOPT_DEVICE void multiply(const Block& block, int depth, Matrix<T> a, Matrix<T> b,
                               Matrix<T> out) const {
    mlp.team.matmul(Product<T>{block.rows, block.cols, depth, a, b, out});
  }

  template <class F>
  METAOPT_DEVICE void for_each_adapting(const F& f) const {
    mlp.for_each_block([&](const Block& block, int index) {
      if (block.adapts) f(block, index);
    });
  }

  template <class F>
  METAOPT_DEVICE void for_each_matrix(int base, const F& f) const {
    for_each_adapting([&](const Block& block, int index) {
      f(of_rows(base, block), block.rows, 2 * index);
      f(of_cols(base, block), block.cols, 2 * index + 1);
    });
  }
};

}  // namespace metaopt
