# GPU replicas behind vllm-router, which finds the ready ones by their labels.
# Build and push the cuda and router targets, name them in the two `image` lines, and apply this file.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: freetoken
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU for an extra replica
  selector:
    matchLabels: {app: freetoken}
  template:
    metadata:
      labels: {app: freetoken}
    spec:
      enableServiceLinks: false # a Service named freetoken would set FREETOKEN_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: freetoken
          image: freetoken:cuda
          args: [HuggingFaceTB/SmolLM2-1.7B-Instruct, --drain-timeout=60]
          env:
            - name: HF_TOKEN # for a gated model
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
          startupProbe: # half an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # checks the front end; if a child process fails, the server exits by itself
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}} # with a ReadWriteMany claim here, new replicas download nothing
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: freetoken-router
spec:
  replicas: 1 # routers do not share what they know of the replicas' caches
  selector:
    matchLabels: {app: freetoken-router}
  template:
    metadata:
      labels: {app: freetoken-router}
    spec:
      serviceAccountName: freetoken-router
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: freetoken:router
          args:
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app=freetoken
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: freetoken
spec:
  selector: {app: freetoken-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: freetoken-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: freetoken-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: freetoken-router
subjects:
  - {kind: ServiceAccount, name: freetoken-router}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: freetoken-router}
