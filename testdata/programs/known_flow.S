// A program whose whole profile can be counted by eye (build with -nostdlib -static). Tests find
// lines by the names in brackets, and the numbers say how often each instruction runs. The files
// in ../recordings hold these line numbers, so no line may move.
#define FUNCTION(name) .globl name; .type name, @function; name:
#define END(name) .size name, . - name

        .text
FUNCTION(_start)
        mov $4, %ebx            // 1
1:      call count_down         // 4  [round]
        lea leaf(%rip), %rax    // 4
        call *%rax              // 4  [indirect]
        dec %ebx                // 4
        jnz 1b                  // 4  [again]
        mov $3, %edi            // 1
        call recurse            // 1  [first]
        call tail               // 1  [to tail]
        mov $60, %eax           // 1
        xor %edi, %edi          // 1
        syscall                 // 1
END(_start)

FUNCTION(count_down)
        mov $5, %ecx            // 4
1:      dec %ecx                // 20 [top]
        jz 2f                   // 20 [zero]
        jmp 1b                  // 16 [back]
2:      ret                     // 4  [done]
END(count_down)

// Four activations, with %edi from 3 down to 0.
FUNCTION(recurse)
        test %edi, %edi         // 4
        jz 1f                   // 4  [deepest]
        dec %edi                // 3
        call recurse            // 3  [deeper]
        ret                     // 3
1:      call leaf               // 1  [bottom]
        ret                     // 1
END(recurse)

FUNCTION(tail)
        nop                     // 1
        jmp leaf                // 1  [tail call]
END(tail)

FUNCTION(leaf)
        nop                     // 6
        ret                     // 6
END(leaf)

        .section .note.GNU-stack, "", @progbits
