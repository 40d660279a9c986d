#!/bin/sh
# check_ptxas.sh warning|error NVCC...
#
# Runs an nvcc command that has -Xptxas=-v, and reports it if ptxas spilled, serialised wgmma or ignored
# setmaxnreg. Each costs much speed, and ptxas only mentions them.
severity=$1
shift
log=$("$@" 2>&1)
status=$?
if [ $status -eq 0 ] && printf '%s\n' "$log" | grep -E '\(C75[0-9]+\)|[1-9][0-9]* bytes (spill|stack frame)' >&2; then
  echo "$severity: ptxas made slow code for a kernel, as the lines above say" >&2
  [ "$severity" = warning ] || exit 1
fi
printf '%s' "$log" | grep -v -E '^ptxas info|bytes stack frame' >&2
exit $status
