// A libcuda.so.1 whose every function is whatever the test's resolver hands out.
void *(*resolver)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  *function = resolver(name);
  if (status) *status = !*function;
  return 0;
}

int cuEventElapsedTime(float *milliseconds, void *start, void *end) {
  return ((int (*)(float *, void *, void *))resolver("cuEventElapsedTime"))(milliseconds, start, end);
}
