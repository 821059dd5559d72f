# A cluster for the Dask operator. Push the images of infra/Dockerfile, put their names here, and
# make a ReadWriteMany claim named lknn-data (or drop the volumes, and use S3).
# Jobs then take --scheduler tcp://lknn-scheduler:8786, from a pod labelled lknn-client: "true".
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: lknn
spec:
  scheduler:
    spec:
      enableServiceLinks: false # the Service lknn-scheduler would set LKNN_SCHEDULER_PORT
      securityContext: &user { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: scheduler
          image: lknn:cpu
          command: [/opt/lknn/service.sh, scheduler]
          env: [{ name: LKNN_HOST, value: 0.0.0.0 }]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          resources:
            requests: { cpu: "1", memory: 1Gi }
    service:
      type: ClusterIP
      selector: { dask.org/cluster-name: lknn, dask.org/component: scheduler }
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 4
    spec:
      securityContext: *user
      containers:
        - name: worker
          image: lknn:cpu
          command: [/opt/lknn/service.sh, worker, --name, $(DASK_WORKER_NAME)]
          env:
            - { name: LKNN_HOST, value: 0.0.0.0 }
            - { name: LKNN_THREADS, value: "4" }
            - { name: LKNN_MEMORY, value: 16GB }
          resources:
            limits: { cpu: "4", memory: 16Gi }
          volumeMounts: [{ name: data, mountPath: /data }]
      volumes: [{ name: data, persistentVolumeClaim: { claimName: lknn-data } }]
---
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: lknn-gpu
spec:
  cluster: lknn
  worker:
    replicas: 1
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: worker
          image: lknn:cuda
          command: [/opt/lknn/service.sh, gpu-worker, --name, $(DASK_WORKER_NAME)]
          env:
            - { name: LKNN_HOST, value: 0.0.0.0 }
            - { name: LKNN_GPU_MEMORY, value: 32GB }
          resources:
            limits: { cpu: "4", memory: 32Gi, nvidia.com/gpu: "1" }
          volumeMounts: [{ name: data, mountPath: /data }]
      volumes: [{ name: data, persistentVolumeClaim: { claimName: lknn-data } }]
---
# Whoever reaches a scheduler or a worker can run code there. The operator scales through both.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lknn
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: lknn }
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: lknn }
        - podSelector:
            matchLabels: { lknn-client: "true" }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
