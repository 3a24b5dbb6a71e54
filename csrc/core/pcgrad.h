// PCGrad's projections, carried out on the Gram matrix.
#pragma once

#include "core/math.h"

namespace metaopt {

// Team (problem, task) writes that task's projected gradient as a combination of all the gradients.
struct ProjectConflicts {
  int tasks;
  const double* grams;    // [problems, tasks, tasks]
  const int64_t* orders;  // [tasks, tasks]; an entry out of range makes its row NaN
  double* combinations;   // [problems, tasks, tasks]

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t index, void* workspace) const {
    const int task = index % tasks;
    const double* gram = grams + (index - task) * tasks;
    double* combination = combinations + index * tasks;
    double* products = static_cast<double*>(workspace);  // of the projected gradient with each
    team.for_each(tasks, [&](int j) {
      products[j] = gram[task * tasks + j];
      combination[j] = math::abs(products[j]) < HUGE_VAL ? j == task : NAN;
    });
    for (int turn = 0; turn < tasks; ++turn) {
      const int64_t other = orders[task * tasks + turn];
      if (other < 0 || other >= tasks) {
        return team.for_each(tasks, [&](int j) { combination[j] = NAN; });
      }
      const double* row = gram + other * tasks;
      if (other == task || !(products[other] < 0 && row[other] > 0)) continue;
      const double amount = -products[other] / row[other];
      team.once([&] { combination[other] += amount; });
      team.for_each(tasks, [&](int j) { products[j] += amount * row[j]; });
    }
  }

  template <class Device>
  void launch(Device& device, int64_t problems) const {
    device.launch(*this, problems * tasks, tasks * sizeof(double));
  }
};

}  // namespace metaopt
