/* Runs the kf_reduce calls on its input with the named instruction set, and writes the results.
 * With "crc32c" it prints the checksum of its input. It lets tests reach processors that only an
 * emulator has. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/crc32c.h"
#include "records.h"
#include "reduce.h"

int main(int argument_count, char **arguments) {
    if (argument_count == 2 && !strcmp(arguments[1], "crc32c")) {
        static char data[1 << 16], copy[1 << 16];
        size_t size = fread(data, 1, sizeof data, stdin);
        uint32_t while_copying = copy_with_crc32c(copy, data, size);
        return printf("%u %u", while_copying, kf_crc32c(copy, size, 0)) < 0;
    }
    if (argument_count != 2 || kf_instructions_select(arguments[1]) != 0) return 1;
    struct {
        int type, operand_count, count, op, divisor;
    } call;
    while (fread(&call, sizeof call, 1, stdin) == 1) {
        kf_operand operands[call.operand_count];
        for (int i = 0; i < call.operand_count; i++) {
            if (fread(&operands[i].type, sizeof(int), 1, stdin) != 1) return 1;
            size_t size = call.count * kf_type_size(operands[i].type);
            void *data = malloc(size);
            if (fread(data, size, 1, stdin) != 1) return 1;
            operands[i].data = data;
        }
        void *target = calloc(call.count, kf_type_size(call.type));
        kf_reduce(target, call.type, operands, call.operand_count, call.count, call.op,
                  call.divisor);
        fwrite(target, kf_type_size(call.type), call.count, stdout);
    }
    return 0;
}
