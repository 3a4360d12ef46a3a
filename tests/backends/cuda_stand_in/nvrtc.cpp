// A stand-in for libnvrtc, for tests only. It hands the source to the script that COMPILE names.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <string>

namespace {

struct Program {
    std::string source, cubin, log;
};

const int kArchitectures[] = {75, 80, 86, 87, 90, 120};

std::string taken(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    unlink(path.c_str());
    return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(kArchitectures), 0; }
int nvrtcGetSupportedArchs(int* all) { return memcpy(all, kArchitectures, sizeof kArchitectures), 0; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) {
    return *program = new Program{source}, 0;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    char name[] = "/tmp/stand-in-XXXXXX";
    close(mkstemp(name));
    const std::string path = name;
    std::ofstream(path) << program->source;
    std::string command = std::string("'") + COMPILE + "' " + path + " " + path + ".cubin 2>" + path + ".log";
    for (int i = 0; i < count; ++i) command += std::string(" ") + options[i];
    const int status = system(command.c_str());
    taken(path), program->cubin = taken(path + ".cubin"), program->log = taken(path + ".log");
    return status != 0;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), 0; }
int nvrtcGetProgramLog(Program* program, char* log) { return program->log.copy(log, std::string::npos), 0; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* cubin) { return program->cubin.copy(cubin, std::string::npos), 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
}
