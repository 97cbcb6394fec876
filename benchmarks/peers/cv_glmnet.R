# Ten consecutive folds of an elastic net. Options: the convergence threshold, and alpha.
source("exchange.R")
alphas <- read("alphas")
answer(
  function() {
    glmnet::cv.glmnet(
      X, y,
      alpha = as.numeric(arguments[4]), lambda = alphas, standardize = FALSE,
      foldid = ceiling(10 * seq_along(y) / length(y)),
      thresh = as.numeric(arguments[3]), maxit = 1e8
    )
  },
  function(fit) fit$cvm
)
