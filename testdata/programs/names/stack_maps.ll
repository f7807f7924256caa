; A stack map, a patch point and a statepoint, with every kind of location.
declare void @llvm.experimental.stackmap(i64, i32, ...)
declare void @llvm.experimental.patchpoint.void(i64, i32, i8*, i32, ...)
declare token @llvm.experimental.gc.statepoint.p0f_isVoidf(i64, i32, void ()*, i32, i32, ...)

define internal void @collect() noinline {
  ret void
}

define internal i64 @mapped(i64 %value) noinline {
  %slot = alloca i64
  store i64 %value, i64* %slot
  call void (i64, i32, ...) @llvm.experimental.stackmap(i64 7, i32 0, i64 %value, i64* %slot, i64 -5, i64 81985529216486895)
  call void (i64, i32, i8*, i32, ...) @llvm.experimental.patchpoint.void(i64 8, i32 13, i8* null, i32 0, i64 %value)
  ret i64 %value
}

define internal void @managed(i64 %size) noinline gc "statepoint-example" {
  %space = alloca i8, i64 %size
  store volatile i8 0, i8* %space
  %token = call token (i64, i32, void ()*, i32, i32, ...) @llvm.experimental.gc.statepoint.p0f_isVoidf(i64 9, i32 0, void ()* @collect, i32 0, i32 0, i32 0, i32 0) ["deopt"(i64 %size)]
  ret void
}

define weak i32 @main() {
  call i64 @mapped(i64 1)
  call void @managed(i64 16)
  call void @managed(i64 32)
  ret i32 0
}
