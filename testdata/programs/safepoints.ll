; Twelve rounds. Each passes stack map 7, and every fourth calls `collect` at statepoint 9.

declare void @llvm.experimental.stackmap(i64, i32, ...)
declare token @llvm.experimental.gc.statepoint.p0f_isVoidf(i64, i32, void ()*, i32, i32, ...)

define void @collect() noinline {
  ret void
}

define i32 @main() gc "statepoint-example" {
entry:
  br label %round
round:
  %count = phi i32 [ 0, %entry ], [ %next, %onward ]
  call void (i64, i32, ...) @llvm.experimental.stackmap(i64 7, i32 0, i32 %count, i32 42)
  %phase = and i32 %count, 3
  %is_due = icmp eq i32 %phase, 0
  br i1 %is_due, label %pause, label %onward
pause:
  call token (i64, i32, void ()*, i32, i32, ...) @llvm.experimental.gc.statepoint.p0f_isVoidf(i64 9, i32 0, void ()* @collect, i32 0, i32 0, i32 0, i32 0)
  br label %onward
onward:
  %next = add i32 %count, 1
  %is_done = icmp eq i32 %next, 12
  br i1 %is_done, label %done, label %round
done:
  ret i32 0
}
