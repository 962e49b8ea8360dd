/* The library that ggml loads. It only starts Python, and asks foldwise.plugin.device for the backend. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Python is opened at run time, so one build serves every version and needs none of its headers. */
#define CALL(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static int start_python(void) {
    const char *library = getenv("FOLDWISE_LIBPYTHON"), *executable = getenv("FOLDWISE_PYTHON");
    if (!library || !executable || !dlopen(library, RTLD_NOW | RTLD_GLOBAL)) {
        fprintf(stderr, "foldwise: cannot start Python: %s\n", library && executable ? dlerror() : "use `foldwise exec`");
        return 0;
    }
    char *locale = strdup(setlocale(LC_CTYPE, NULL));
    CALL(void, Py_SetProgramName, void *)(CALL(void *, Py_DecodeLocale, const char *, size_t *)(executable, NULL));
    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    CALL(void, Py_InitializeEx, int)(0);
    CALL(void *, PyImport_ImportModule, const char *)("signal"); /* its first import takes Ctrl-C from the program */
    sigaction(SIGINT, &interrupt, NULL);
    CALL(void *, PyEval_SaveThread, void)(); /* ggml may call from any thread */
    setlocale(LC_CTYPE, locale);
    free(locale);
    return 1;
}

void *ggml_backend_init(void) {
    int has_python = dlsym(RTLD_DEFAULT, "Py_IsInitialized") && CALL(int, Py_IsInitialized, void)();
    if (!has_python && !start_python()) return NULL;

    int lock = CALL(int, PyGILState_Ensure, void)();
    void *module = CALL(void *, PyImport_ImportModule, const char *)("foldwise.plugin.device");
    void *address = module ? CALL(void *, PyObject_CallMethod, void *, const char *, const char *, ...)(module, "register", NULL) : NULL;
    void *registry = address ? CALL(void *, PyLong_AsVoidPtr, void *)(address) : NULL;
    if (!address) CALL(void, PyErr_Print, void)();
    CALL(void, PyGILState_Release, int)(lock);
    return registry;
}

/* A program whose ggml has a backend built in, such as llama-completion, may never look at GGML_BACKEND_PATH. */
__attribute__((constructor)) static void register_when_preloaded(void) {
    static const char variable[] = "GGML_BACKEND_PATH";
    if (!getenv(variable) || !getenv("LD_PRELOAD") || !dlsym(RTLD_DEFAULT, "ggml_backend_load")) return;
    if (CALL(size_t, ggml_backend_reg_count, void)() == 0) return;
    CALL(void *, ggml_backend_load, const char *)(getenv(variable));
    unsetenv(variable);
}
