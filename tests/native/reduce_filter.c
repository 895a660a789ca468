/* Runs the kf_reduce calls on its input with the named instruction set, and writes the results.
 * With "crc32c" it prints the checksum of its input, and with "int8" it packs and unpacks it.
 * It lets tests reach processors that only an emulator has. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "int8.h"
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
    if (argument_count == 3 && !strcmp(arguments[1], "int8")) {
        static double values[1 << 12], errors[1 << 12], packed[1 << 12];
        int type = atoi(arguments[2]);
        size_t size = kf_type_size(type), count = fread(values, size, 1 << 12, stdin);
        kf_pack(packed, values, errors, type, count);
        kf_unpack(values, packed, type, count);
        fwrite(packed, 1, kf_packed_bytes(type, count), stdout);
        fwrite(values, size, count, stdout);
        return fwrite(errors, size, count, stdout) != count;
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
