// The few calls of the CUDA driver that a program makes to learn which GPUs there are.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

static int num_visible(void) {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) return atoi(getenv("SIMULATED_GPUS"));
  int count = *chosen != 0;
  for (; *chosen; ++chosen) count += *chosen == ',';
  return count;
}

// The number on the host of the GPU that this process sees as `ordinal`.
static int physical(int ordinal) {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) return ordinal;
  while (ordinal--) chosen = strchr(chosen, ',') + 1;
  return atoi(chosen);
}

static int answer(int* place, int value) {
  *place = value;
  return SUCCESS;
}

int cuInit(unsigned flags) { return num_visible() ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuDeviceGetCount(int* count) { return answer(count, num_visible()); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != CAPABILITY_MAJOR && attribute != CAPABILITY_MINOR) return INVALID_VALUE;
  return answer(value, attribute == CAPABILITY_MAJOR ? 9 : 0);
}

int cuDeviceGetName(char* name, int length, int device) {
  strncpy(name, "Simulated GPU", length);
  return SUCCESS;
}

int cuDeviceGetUuid(char* uuid, int device) {
  memset(uuid, 0, 16);
  uuid[15] = 1 + physical(device);
  return SUCCESS;
}
