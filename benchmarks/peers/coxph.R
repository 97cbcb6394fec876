# The option is the number of rows in each fit. The first column marks the events.
source("exchange.R")
members <- split(seq_along(y), (seq_along(y) - 1) %/% as.integer(arguments[3]))
members <- lapply(members, function(i) list(x = X[i, -1], y = survival::Surv(y[i], X[i, 1])))
control <- survival::coxph.control()
answer(
  function() {
    sapply(members, function(member) {
      survival::coxph.fit(
        member$x, member$y, NULL, NULL, NULL, control, NULL, "efron", NULL, resid = FALSE
      )$coefficients
    })
  },
  as.vector
)
