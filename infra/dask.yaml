# Settings for Dask workers that run lknn. Point DASK_CONFIG at this file.
distributed:
  worker:
    memory:
      # lknn sizes its own tasks and keeps no data in Dask, so there is nothing to spill,
      # and a paused worker would never resume.
      target: false
      spill: false
      pause: false
  admin:
    tick:
      limit: 60s # compiling a kernel, the first time, holds the interpreter for some seconds
