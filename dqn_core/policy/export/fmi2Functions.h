/* The types of FMI 2 that fmu.c uses, for building its binary here. An importer builds it with the standard's header. */

#include <stddef.h>

#define fmi2TypesPlatform "default"
#define fmi2Version "2.0"

typedef void *fmi2Component, *fmi2ComponentEnvironment, *fmi2FMUstate;
typedef unsigned int fmi2ValueReference;
typedef double fmi2Real;
typedef int fmi2Integer, fmi2Boolean, fmi2StatusKind;
typedef const char *fmi2String;
typedef char fmi2Byte;
typedef enum { fmi2OK, fmi2Warning, fmi2Discard, fmi2Error } fmi2Status;
typedef enum { fmi2ModelExchange, fmi2CoSimulation } fmi2Type;

typedef void (*fmi2CallbackLogger)(fmi2ComponentEnvironment, fmi2String, fmi2Status, fmi2String, fmi2String, ...);
typedef struct {
    fmi2CallbackLogger logger;
    void (*unused[3])(void);
    fmi2ComponentEnvironment componentEnvironment;
} fmi2CallbackFunctions;

/* The library exports what fmu.c defines, and hides policy.c, so that two controllers can share a process. */
#pragma GCC visibility push(default)
