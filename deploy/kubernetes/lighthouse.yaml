# First: kubectl create secret generic convoy --from-literal=token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: convoy-lighthouse
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each see a part of every job.
  selector:
    matchLabels: {app: convoy-lighthouse}
  template:
    metadata:
      labels: {app: convoy-lighthouse}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: lighthouse
          image: convoy:0.1.0 # Yours, from the Dockerfile's target "lighthouse".
          args: [--log-json]
          env:
            - name: CONVOY_TOKEN
              valueFrom:
                secretKeyRef: {name: convoy, key: token}
          ports:
            - {name: grpc, containerPort: 29510}
            - {name: http, containerPort: 29511}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: convoy-lighthouse
spec:
  selector: {app: convoy-lighthouse}
  ports:
    - {name: grpc, port: 29510}
    - {name: http, port: 29511}
