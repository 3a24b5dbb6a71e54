#include "harness.h"
// The kernels come after the teams.
#include "core/cca.h"
#include "core/cca_rows.h"
#include "core/factor.h"

using namespace emulator;
using namespace metaopt;

struct Moments {
  std::vector<double> rows, mean_a, mean_b, covariance;
};

template <class T>
struct Views {
  std::vector<T> x, y;
};

template <class T, class AnyDevice>
Moments moments(AnyDevice& device, const RowChunks& batch, int problems, const Views<T>& a,
                const Views<T>* b) {
  const int width = batch.width();
  const auto blank = [&](int64_t size) { return std::vector<double>(problems * size, NAN); };
  auto partials = blank(batch.chunks * Partial::size(width));
  Moments m{blank(1), blank(width), blank(width), blank(width * width)};
  ChunkMoments<T> kernel{batch, partials.data(), {a.x.data(), a.y.data()}};
  if (b) kernel.b[0] = b->x.data(), kernel.b[1] = b->y.data();
  launch_on_rows(device, problems, kernel);
  device.launch(CombineMoments{width, batch.chunks, partials.data(), m.rows.data(), m.mean_a.data(),
                               m.mean_b.data(), m.covariance.data()},
                problems, 0);
  return m;
}

enum class Flaw { kNone, kMasked, kConstantColumn, kNan };

struct Case {
  int problems, rows, dim_x, dim_y, rank;
  double lam;
  Flaw flaw = Flaw::kNone;
};

// The whole layer, forward and backward.
template <class T, class AnyDevice>
Results layer(AnyDevice& device, const Case& c) {
  std::mt19937 generator(0);
  const int all_rows = c.problems * c.rows, width = c.dim_x + c.dim_y;
  const auto draw = [&] {
    return Views<T>{uniform<T>(generator, all_rows * c.dim_x),
                    uniform<T>(generator, all_rows * c.dim_y)};
  };
  Views<T> input = draw(), upstream = draw(), output = draw(), gradient = draw();
  const auto mask = std::make_unique<bool[]>(all_rows);
  for (int row = 0; row < all_rows; ++row) {
    mask[row] = row % 3 > 0;
    input.x[row * c.dim_x] += input.y[row * c.dim_y];
    if (c.flaw == Flaw::kConstantColumn) input.y[row * c.dim_y + 1] = 7;
  }
  if (c.flaw == Flaw::kNan) input.x[1] = NAN;
  const RowChunks batch =
      cut_into_chunks(c.dim_x, c.dim_y, c.rows, c.flaw == Flaw::kMasked ? mask.get() : nullptr);
  const CcaSettings settings{{c.dim_x, c.dim_y}, c.rank, c.lam, 1e-4, true, 1e-7};

  const Moments m = moments<T>(device, batch, c.problems, input, nullptr);
  std::vector<double> shift(m.covariance.size(), NAN), k = shift, report(2 * c.problems, NAN);
  std::vector<double> state(c.problems * CcaState::size(width), NAN);
  launch_cca(device, c.problems,
             CcaSolve{settings, m.covariance.data(), m.rows.data(), shift.data(), state.data(),
                      report.data()});
  Displace<T> forward{batch, {output.x.data(), output.y.data()}};
  forward.terms[forward.term_count++] = {
      {input.x.data(), input.y.data()}, m.mean_a.data(), shift.data()};
  launch_on_rows(device, c.problems, forward);

  const Moments cross = moments<T>(device, batch, c.problems, input, &upstream);
  launch_cca(device, c.problems,
             CcaPullBack{settings, state.data(), cross.covariance.data(), k.data()});
  Displace<T> backward{batch, {gradient.x.data(), gradient.y.data()}};
  backward.terms[backward.term_count++] = {
      {upstream.x.data(), upstream.y.data()}, cross.mean_b.data(), shift.data()};
  backward.terms[backward.term_count++] = {
      {input.x.data(), input.y.data()}, m.mean_a.data(), k.data()};
  launch_on_rows(device, c.problems, backward);

  Results results;
  for (const auto* values : {&output.x, &output.y, &gradient.x, &gradient.y}) {
    append(results, *values);
  }
  return results;
}

// Rows that are longer than a warp, which no whole solve is quick enough to have here.
struct OrthogonalizeLongRows {
  static constexpr int kRows = 3, kCols = 40;
  double* rows;

  template <class Team>
  void operator()(const Team& team, int64_t, void* workspace) const {
    double* squares = static_cast<double*>(workspace);
    orthogonalize(team, kRows, kCols, kCols, 1e-12, {{rows, 2 * kCols}, kCols}, squares,
                  squares + kRows);
  }
};

int main() {
  const Case cases[] = {
      {1, 20, 2, 4, 1, 100},                       // the second view is wider; a low rank
      {1, 3, 3, 3, 3, 10},                         // fewer rows than columns
      {1, 20, 2, 2, 2, 3, Flaw::kConstantColumn},  // a singular covariance; rejected steps
      {3, 9, 1, 1, 1, 100, Flaw::kMasked},         // a block takes two problems in turn
  };
  for (const Case& c : cases) {
    require_agreement("float64", 1e-5, [&](auto& device) { return layer<double>(device, c); });
  }
  require_agreement("float32, several chunks", 1e-5, [](auto& device) {
    return layer<float>(device, {1, 530, 2, 1, 1, 100, Flaw::kMasked});
  });
  require_agreement("long rows", 1e-10, [](auto& device) {
    using Kernel = OrthogonalizeLongRows;
    std::mt19937 generator(0);
    Results rows = uniform<double>(generator, Kernel::kRows * 2 * Kernel::kCols);
    device.launch(Kernel{rows.data()}, 1, 2 * Kernel::kRows * sizeof(double));
    return rows;
  });

  Device device;
  for (double value : layer<float>(device, {1, 5, 2, 2, 2, 10, Flaw::kNan})) {
    require(std::isnan(value), "a failed solve gives NaN");
  }
}
