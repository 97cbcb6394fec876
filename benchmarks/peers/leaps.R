source("exchange.R")
answer(function() leaps::regsubsets(X, y, nvmax = ncol(X)), function(fit) summary(fit)$rss)
