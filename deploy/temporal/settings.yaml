# Temporal's dynamic configuration.

# Each node has a task queue with one poller. With more partitions, idle nodes cost four times the CPU.
matching.numTaskqueueReadPartitions:
  - value: 1
matching.numTaskqueueWritePartitions:
  - value: 1
# Each node keeps one poll open, and by default the 1,201st is refused.
frontend.namespaceCount:
  - value: 100000
# After a restart every node polls at once. The defaults are 1,200 to 3,000 calls a second.
frontend.rps:
  - value: 50000
frontend.namespaceRPS:
  - value: 50000
matching.rps:
  - value: 50000
history.rps:
  - value: 50000
# By default, each node's queue is written once a minute, even when it is empty.
matching.updateAckInterval:
  - value: 5m
# Drops a server that froze or lost power. Its open polls would go on taking tasks for a minute, each lost for 10 s.
frontend.keepAliveTime:
  - value: 4s
frontend.keepAliveTimeout:
  - value: 5s
# What its tables on PostgreSQL can hold.
limit.maxIDLength:
  - value: 255
