# Options: the convergence threshold, and the family.
source("exchange.R")
alphas <- read("alphas")
answer(
  function() {
    glmnet::glmnet(
      X, y,
      family = arguments[4], lambda = alphas, standardize = FALSE,
      thresh = as.numeric(arguments[3]), maxit = 1e8,
      type.gaussian = if (nrow(X) > ncol(X)) "covariance" else "naive"
    )
  },
  function(fit) as.vector(as.matrix(coef(fit)))
)
