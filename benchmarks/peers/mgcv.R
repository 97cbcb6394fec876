# The options are the function, the family and the number of rows in each fit.
source("exchange.R")
terms <- sprintf("s(X%d, bs = 'cr', k = 10)", seq_len(ncol(X)))
frame <- data.frame(X, y)
members <- split(frame, (seq_along(y) - 1) %/% as.integer(arguments[5]))
fit <- function(rows) {
  fitter <- getExportedValue("mgcv", arguments[3])
  method <- if (arguments[3] == "bam") "fREML" else "REML"
  fitted(fitter(reformulate(terms, "y"), arguments[4], rows, method = method))[1:5]
}
answer(function() sapply(members, fit), as.vector, function() fit(frame[1:500, ]))
