// Small matrix products in register tiles, on one thread.
//
// A BLAS call costs more than these products do, and cannot step the weights and sum the gradients
// while the tile is still in registers.
#pragma once

#include "cpu/simd.h"

namespace metaopt::cpu {
inline namespace METAOPT_TARGET {

constexpr int kTilePacks = kRegisters == 32 ? 4 : 3;
constexpr int kPanelDepth = 128;  // a panel of b then fits the first-level cache

// As many rows as leave registers for one row of b and one element of a.
constexpr int tile_rows(int packs) { return smaller(10, (kRegisters - packs - 1) / packs); }

// Rows [row, row + kRows) of a product that is kPacks wide.
template <int kRows, int kPacks, class T>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const Product<T>& p, int row) {
  Pack<T> tile[kRows][kPacks] = {};
  const int64_t a_rows = p.a.row_stride, a_cols = p.a.col_stride, b_rows = p.b.row_stride;
  const T *a = p.a.data + row * a_rows, *b = p.b.data;
  int remaining = p.depth;
  do {
    Pack<T> right[kPacks];
    unroll<kPacks>([&](auto j) { right[j] = load(b + j * kLanes<T>); });
    unroll<kRows>([&](auto i) {
      const T left = a[i * a_rows];
      unroll<kPacks>([&](auto j) { tile[i][j] += left * right[j]; });
    });
    a += a_cols;
    b += b_rows;
  } while (--remaining);

  // destination = source + scale tile. Copies of the views cannot alias what is stored.
  const auto emit = [&](const Matrix<T> destination, const Matrix<T> source, T scale,
                        auto has_source) {
    T* to = destination.from(row, 0).data;
    const T* from = source.from(row, 0).data;
    unroll<kRows>([&](auto i) {
      unroll<kPacks>([&](auto j) {
        const int col = j * kLanes<T>;
        store(to + col, has_source ? load(from + col) + scale * tile[i][j] : scale * tile[i][j]);
      });
      to += destination.row_stride;
      from += source.row_stride;
    });
  };
  if (p.total.data) emit(p.total, p.total, 1, std::true_type{});
  if (!p.out.data) return;
  p.base.data ? emit(p.out, p.base, p.scale, std::true_type{})
              : emit(p.out, p.base, p.scale, std::false_type{});
}

template <int kPacks, class T, int... I>
METAOPT_INLINE void multiply_tiles(const Product<T>& p, std::integer_sequence<int, I...>) {
  static constexpr void (*kTiles[])(const Product<T>&, int) = {multiply_tile<I + 1, kPacks, T>...};
  constexpr int kMost = sizeof...(I);
  for (int row = 0; row < p.rows;) {
    // The last two tiles share their rows evenly: a thin tile cannot hide the latency of an FMA.
    const int left = p.rows - row;
    const int rows = left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
    kTiles[rows - 1](p, row);
    row += rows;
  }
}

// Copies a panel whose columns are contiguous into one whose rows are.
template <class T>
[[gnu::noinline, gnu::flatten]] void transpose_panel(const Matrix<T> source, int depth, int cols,
                                                     const Matrix<T> destination) {
  constexpr int n = kLanes<T>;
  for (int col = 0; col < cols; col += n) {
    const T* columns[n];
    unroll<n>([&](auto j) { columns[j] = &source(0, smaller<int>(col + j, cols - 1)); });
    // Half as many rows take half the shuffles.
    const auto copy = [&](int k, auto rows) {
      Pack<T> square[n];
      unroll<n>([&](auto j) { square[j] = load(columns[j] + k); });
      transpose<T>(square);
      T* row = destination.data + k * destination.row_stride + col;
      unroll<rows>([&](auto i) { store(row + i * destination.row_stride, square[i]); });
    };
    int k = 0;
    for (; k + n / 2 < depth; k += n) copy(k, std::integral_constant<int, n>{});
    if (k < depth) copy(k, std::integral_constant<int, n / 2>{});
  }
}

// A product that is at most kTilePacks wide, with contiguous rows of b.
template <class T>
METAOPT_INLINE void multiply_panel(const Product<T>& p) {
  const int packs = ceil_div(p.cols, kLanes<T>);
  unroll<kTilePacks>([&](auto i) {
    if (packs != i + 1) return;
    multiply_tiles<i + 1>(p, std::make_integer_sequence<int, tile_rows(i + 1)>{});
  });
}

template <class T>
[[gnu::noinline, gnu::flatten]] void multiply_by_panels(const Product<T>& p) {
  alignas(kPackBytes) T transposed[kPanelDepth * kTilePacks * kLanes<T>];
  for (int col = 0; col < p.cols;) {
    const int left = ceil_div(p.cols - col, kLanes<T>);
    const int packs = left == kTilePacks + 1 ? kTilePacks - 1 : smaller(left, kTilePacks);
    for (int k = 0; k < p.depth; k += kPanelDepth) {
      Product<T> panel{p.rows,
                       smaller(packs * kLanes<T>, p.cols - col),
                       smaller(kPanelDepth, p.depth - k),
                       p.a.from(0, k),
                       p.b.from(k, col),
                       p.out.from(0, col),
                       (k == 0 ? p.base : p.out).from(0, col),
                       p.scale,
                       p.total.from(0, col)};
      if (p.b.col_stride != 1) {
        const Matrix<T> rows_of_b{transposed, packs * kLanes<T>};
        transpose_panel(panel.b, panel.depth, panel.cols, rows_of_b);
        panel.b = rows_of_b;
      }
      multiply_panel(panel);
    }
    col += packs * kLanes<T>;
  }
}

// Inner products of kRows rows of a with kCols columns of b, both contiguous.
template <int kRows, int kCols, class T>
[[gnu::noinline, gnu::flatten]] void dot_tile(const Product<T>& p, int row, int col) {
  Pack<T> tile[kRows][kCols] = {};
  const T *a = &p.a(row, 0), *b = &p.b(0, col);
  const int64_t a_rows = p.a.row_stride, b_cols = p.b.col_stride;
  const auto accumulate = [&](const auto& read) {
    Pack<T> right[kCols];
    unroll<kCols>([&](auto j) { right[j] = read(b + j * b_cols); });
    unroll<kRows>([&](auto i) {
      const Pack<T> left = read(a + i * a_rows);
      unroll<kCols>([&](auto j) { tile[i][j] += left * right[j]; });
    });
  };
  int remaining = p.depth;
  for (; remaining >= kLanes<T>; remaining -= kLanes<T>, a += kLanes<T>, b += kLanes<T>) {
    accumulate([](const T* source) { return load(source); });
  }
  if (remaining) {
    Pack<Bits<T>> lanes;
    unroll<kLanes<T>>([&](auto lane) { lanes[int{lane}] = lane; });
    const auto is_live = lanes < remaining;
    accumulate([&](const T* source) { return is_live ? load(source) : Pack<T>{}; });
  }
  T sums[kRows][kCols];
  unroll<kRows>(
      [&](auto i) { unroll<kCols>([&](auto j) { sums[i][j] = sum_lanes<T>(tile[i][j]); }); });
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kCols; ++j) p.emit(row + i, col + j, sums[i][j]);
  }
}

template <class T, int... I>
METAOPT_INLINE void multiply_by_dots(const Product<T>& p, std::integer_sequence<int, I...>) {
  constexpr int kCols = kRegisters == 32 ? 5 : 3, kRows = sizeof...(I) / kCols;
  static constexpr void (*kTiles[])(const Product<T>&, int,
                                    int) = {dot_tile<I / kCols + 1, I % kCols + 1, T>...};
  for (int col = 0; col < p.cols; col += kCols) {
    const int cols = smaller(kCols, p.cols - col);
    for (int row = 0; row < p.rows; row += kRows) {
      kTiles[(smaller(kRows, p.rows - row) - 1) * kCols + cols - 1](p, row, col);
    }
  }
}

template <class T>
[[gnu::noinline, gnu::flatten]] void matmul(const Product<T>& p) {
  // Transposing b pays only if the result has enough rows to reuse it and columns to fill a pack.
  if (p.b.col_stride != 1 && (p.cols < 8 || p.rows <= 2)) {
    return multiply_by_dots(p, std::make_integer_sequence<int, kRegisters == 32 ? 20 : 9>{});
  }
  const bool is_one_panel =
      p.b.col_stride == 1 && p.cols <= kTilePacks * kLanes<T> && p.depth <= kPanelDepth;
  is_one_panel ? multiply_panel(p) : multiply_by_panels(p);
}

}  // namespace METAOPT_TARGET
}  // namespace metaopt::cpu
