// Stands in for the compiler's header: SIMDe's portable AVX-512, under the intrinsics' own names.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
