data {
  int<lower=1> T;
  int<lower=1> K;
  vector[T] y;
}
parameters {
  simplex[K] initial;
  array[K] simplex[K] rows;
  ordered[K] mu;
  vector<lower=0>[K] sigma;
}
model {
  matrix[K, K] transition;
  matrix[K, T] density;
  for (k in 1:K) {
    transition[k] = rows[k]';
    density[k] = (-0.5 * square((y - mu[k]) / sigma[k]) - log(sigma[k]))';
  }
  mu ~ normal(mean(y), 2.5 * sd(y));
  sigma ~ lognormal(log(sd(y)), 1.5);
  target += hmm_marginal(density, transition, initial);
}
