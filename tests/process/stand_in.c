// A plugin that poses as the platform POSES_AS, on the real CPU plugin in REAL_PLUGIN. It prints its
// options and environment, and its processes exchange their numbers of devices as CUDA's do.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

static PJRT_Api real, api;
static int64_t node, nodes = 1, each = 1;

static int failed_with;
static PJRT_Error* note_error(PJRT_Error_Code code, const char* message, size_t size) {
  failed_with = code;
  return (PJRT_Error*)&failed_with;
}
static PJRT_CallbackError callback_error = note_error;

static void exchange(PJRT_Client_Create_Args* args) {
  char key[] = {'n', 0, node}, value[] = {0, each};
  PJRT_KeyValuePutCallback_Args put = {sizeof put, 0, key, 3, value, 2, &callback_error, args->kv_put_user_arg};
  if (args->kv_put_callback(&put)) abort();
  PJRT_KeyValueTryGetCallback_Args absent = {sizeof absent, 0, key, 2, &callback_error, args->kv_try_get_user_arg};
  if (!args->kv_try_get_callback(&absent) || failed_with != PJRT_Error_Code_NOT_FOUND) abort();
  for (key[2] = 0; key[2] < nodes; key[2]++) {
    PJRT_KeyValueGetCallback_Args get = {sizeof get, 0, key, 3, 60000, &callback_error, args->kv_get_user_arg};
    if (args->kv_get_callback(&get) || get.value_size != 2 || get.value[1] != each) abort();
    get.value_deleter_callback(get.value);
  }
}

static PJRT_Error* create(PJRT_Client_Create_Args* args) {
  for (const PJRT_NamedValue* at = args->create_options; at < args->create_options + args->num_options; at++) {
    printf("%.*s=", (int)at->name_size, at->name);
    if (at->type == PJRT_NamedValue_kBool) printf("%d", at->bool_value);
    if (at->type == PJRT_NamedValue_kFloat) printf("%g", at->float_value);
    if (at->type == PJRT_NamedValue_kInt64) printf("%ld", at->int64_value);
    if (at->type == PJRT_NamedValue_kInt64List) {
      for (each = 0; each < at->value_size; each++) printf("[%ld]", at->int64_array_value[each]);
    }
    if (!strncmp(at->name, "node_id", 7)) node = at->int64_value;
    if (!strncmp(at->name, "num_nodes", 9)) nodes = at->int64_value;
    printf(" ");
  }
  if (nodes > 1) exchange(args);
  // A pod numbers its hosts in its own way.
  if (getenv("POD")) sscanf(getenv("POD"), "%ld of %ld with %ld", &node, &nodes, &each);
  printf("own NCCL host: %d, %s\n", !!getenv("NCCL_HOSTID"), getenv("LIBTPU_INIT_ARGS") ?: "");
  fflush(stdout);
  PJRT_NamedValue count = {sizeof count, 0, "cpu_device_count", 16, PJRT_NamedValue_kInt64, {.int64_value = nodes * each}, 1};
  args->create_options = &count;
  args->num_options = 1;
  return real.PJRT_Client_Create(args);
}

static PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = getenv("POSES_AS");
  args->platform_name_size = strlen(args->platform_name);
  return 0;
}

static int id_of(PJRT_DeviceDescription* description) {
  PJRT_DeviceDescription_Id_Args args = {sizeof args, 0, description};
  real.PJRT_DeviceDescription_Id(&args);
  return args.id;
}

static PJRT_Error* is_addressable(PJRT_Device_IsAddressable_Args* args) {
  PJRT_Device_GetDescription_Args described = {sizeof described, 0, args->device};
  real.PJRT_Device_GetDescription(&described);
  args->is_addressable = id_of(described.device_description) / each == node;
  return 0;
}

// Two cores on each chip. The chips of a host lie against the order of their ids.
static PJRT_Error* attributes(PJRT_DeviceDescription_Attributes_Args* args) {
  int id = id_of(args->device_description);
  int64_t* coords = calloc(3, sizeof *coords);
  coords[0] = (each - 1 - id % each) / 2;
  coords[2] = id / each;
  PJRT_NamedValue* all = calloc(2, sizeof *all);
  all[0] = (PJRT_NamedValue){sizeof *all, 0, "coords", 6, PJRT_NamedValue_kInt64List, {.int64_array_value = coords}, 3};
  all[1] = (PJRT_NamedValue){sizeof *all, 0, "core_on_chip", 12, PJRT_NamedValue_kInt64, {.int64_value = id % 2}, 1};
  args->attributes = all;
  args->num_attributes = 2;
  return 0;
}

const PJRT_Api* GetPjrtApi(void) {
  const PJRT_Api* (*entry)(void) = dlsym(dlopen(getenv("REAL_PLUGIN"), RTLD_NOW), "GetPjrtApi");
  api = real = *entry();
  api.PJRT_Client_Create = create;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Device_IsAddressable = is_addressable;
  api.PJRT_DeviceDescription_Attributes = attributes;
  return &api;
}
