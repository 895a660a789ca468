# An elastic job with one launcher in each pod. This file has not run on a cluster.
#
#   kubectl create secret generic training --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
#   kubectl patch job training -p '{"spec": {"parallelism": 6}}'
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  parallelism: 3
  backoffLimit: 20
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 90
      containers:
        - name: worker
          image: your-training-image
          command: [kungfu-run]
          args:
            - -self=$(POD_IP)
            - -np=1
            - -min-np=1
            - -max-np=16
            - -rendezvous=redis://training-store:6379
            - -job-id=training
            - -leave-timeout=60s
            - python
            - train.py
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KUNGFU_JOB_SECRET
              valueFrom: {secretKeyRef: {name: training, key: secret}}
---
# Whoever can reach this Redis can change the job's size, or end it. Give it a password or a
# NetworkPolicy on a shared cluster.
apiVersion: v1
kind: Pod
metadata:
  name: training-store
  labels: {app: training-store}
spec:
  containers:
    - name: redis
      image: redis:7
      args: [--save, ""]
---
apiVersion: v1
kind: Service
metadata:
  name: training-store
spec:
  selector: {app: training-store}
  ports:
    - port: 6379
