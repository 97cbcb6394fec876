# The R side of benchmarks/outside.py.
arguments <- commandArgs(TRUE)
read <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
data <- matrix(read("data"), as.integer(arguments[2]))
X <- data[, -1]
y <- data[, 1]

# The first call loads code, so the second is timed.
answer <- function(fit, result, first = fit) {
  first()
  start <- Sys.time()
  fitted <- fit()
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  writeBin(c(seconds, result(fitted)), file.path(arguments[1], "answer"))
}
