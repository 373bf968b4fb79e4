# The jobs of simulation.py in rxode2. Usage: Rscript rxode2.R SUBJECTS REPEATS THREADS. Prints one line of JSON.
suppressPackageStartupMessages(library(rxode2))
arguments <- as.integer(commandArgs(trailingOnly = TRUE))
threads <- arguments[3]

individual <- "
  cl <- 3 * (wt / 70)^0.75 * exp(eta_cl)
  v <- 40 * wt / 70 * exp(eta_v)
  ka <- exp(eta_ka)
"
jobs <- list(
  closed = "cp <- linCmt()",
  ode = "
    d/dt(depot) <- -ka * depot
    d/dt(central) <- ka * depot - cl * 5 * central / (5 * v + central)
    cp <- central / v
  "
)
times <- seq(312, 336, by = 0.5)
events <- et(amt = 100, ii = 24, addl = 13) |> add.sampling(times)

simulate <- function(model, n) {
  started <- Sys.time()
  cpu <- sum(proc.time()[1:2])
  subjects <- data.frame(
    wt = rlnorm(n, log(70), 0.2),
    eta_cl = rnorm(n, 0, sqrt(0.1)), eta_v = rnorm(n, 0, sqrt(0.1)), eta_ka = rnorm(n, 0, sqrt(0.3))
  )
  solved <- rxSolve(model, subjects, events, cores = threads, rtol = 1e-6, atol = 1e-8, returnType = "data.frame")
  solving <- as.numeric(Sys.time() - started, units = "secs")
  cp <- matrix(solved$cp, nrow = n, byrow = TRUE)
  bands <- apply(cp, 2, quantile, c(0.05, 0.25, 0.5, 0.75, 0.95))
  peak <- cp[cbind(seq_len(n), max.col(cp, "first"))]
  trough <- cp[cbind(seq_len(n), max.col(-cp, "first"))]
  auc <- 0.5 * (rowSums(cp) - (cp[, 1] + cp[, length(times)]) / 2)
  total <- as.numeric(Sys.time() - started, units = "secs")
  c(total = total, solve = solving, cpu = sum(proc.time()[1:2]) - cpu, auc = median(auc))
}

set.seed(1)
results <- vapply(names(jobs), function(job) {
  model <- rxode2(paste(individual, jobs[[job]]))
  simulate(model, 10)
  runs <- replicate(arguments[2], simulate(model, arguments[1]))
  best <- runs[, which.min(runs["total", ])]
  sprintf('"%s": {%s}', job, paste(sprintf('"%s": %f', names(best), best), collapse = ", "))
}, "")
cat(sprintf('\n{"version": "%s", %s}\n', packageVersion("rxode2"), paste(results, collapse = ", ")))
