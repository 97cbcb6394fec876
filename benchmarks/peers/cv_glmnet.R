# Ten consecutive folds of an elastic net. Option: the convergence threshold.
source("exchange.R")
alphas <- read("alphas")
answer(
  function() {
    glmnet::cv.glmnet(
      X, y,
      alpha = 0.5, lambda = alphas, standardize = FALSE,
      foldid = ceiling(10 * seq_along(y) / length(y)),
      thresh = as.numeric(arguments[3]), maxit = 1e8
    )
  },
  function(fit) fit$cvm
)
