# tfdist manifests configs/cartpole.yaml --image tfdist --kind jobset --token-secret tfdist-token
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cartpole
  labels:
    app.kubernetes.io/name: tfdist
    app.kubernetes.io/instance: cartpole
data:
  config.yaml: |
    env: CartPole-v1
    algorithm:
      name: ppo
      batch_steps: 2048
      unroll_steps: 128
      learning_rate:
        start: 0.001
        end: 0.0
      discount: 0.99
      minibatch_steps: 256
      epochs: 10
    model:
      hidden:
      - 64
      - 64
      activation: tanh
    steps: 200000
    seed: 0
    directory: /mnt/runs/cartpole
    evaluation:
      every_episodes: 100
      episodes: 10
    cluster:
      chief:
      - "cartpole-chief-0-0.cartpole:2222"
      ps:
      - "cartpole-ps-0-0.cartpole:2222"
      worker:
      - "cartpole-worker-0-0.cartpole:2222"
      - "cartpole-worker-0-1.cartpole:2222"
    workers: 2
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cartpole-volumes
  labels:
    app.kubernetes.io/name: tfdist
    app.kubernetes.io/instance: cartpole
spec:
  serviceName: cartpole
  selector:
    matchLabels:
      app.kubernetes.io/name: tfdist-volumes
      app.kubernetes.io/instance: cartpole
      app.kubernetes.io/component: volumes
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tfdist-volumes
        app.kubernetes.io/instance: cartpole
        app.kubernetes.io/component: volumes
    spec:
      schedulingGates:
      - name: tfdist/never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: unused
        image: tfdist
        resources:
          requests:
            cpu: "1m"
            memory: "1Mi"
          limits:
            cpu: "1m"
            memory: "1Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
  volumeClaimTemplates:
  - metadata:
      name: runs
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: "10Gi"
  - metadata:
      name: rescue
    spec:
      accessModes:
      - ReadWriteOnce
      resources:
        requests:
          storage: "10Gi"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cartpole
  labels:
    app.kubernetes.io/name: tfdist
    app.kubernetes.io/instance: cartpole
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tfdist
      app.kubernetes.io/instance: cartpole
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: tfdist
          app.kubernetes.io/instance: cartpole
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cartpole-clients
  labels:
    app.kubernetes.io/name: tfdist
    app.kubernetes.io/instance: cartpole
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tfdist
      app.kubernetes.io/instance: cartpole
      app.kubernetes.io/component: chief
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          tfdist-client: cartpole
    ports:
    - port: 2222
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: cartpole
  labels:
    app.kubernetes.io/name: tfdist
    app.kubernetes.io/instance: cartpole
spec:
  network:
    enableDNSHostnames: true
    subdomain: cartpole
    publishNotReadyAddresses: true
  successPolicy:
    operator: All
    targetReplicatedJobs:
    - chief
  failurePolicy:
    maxRestarts: 0
  replicatedJobs:
  - name: chief
    replicas: 1
    template:
      spec:
        completionMode: Indexed
        completions: 1
        parallelism: 1
        backoffLimitPerIndex: 6
        podFailurePolicy:
          rules:
          - action: Ignore
            onPodConditions:
            - type: DisruptionTarget
              status: "True"
          - action: Ignore
            onExitCodes:
              operator: In
              values:
              - 143
          - action: FailIndex
            onExitCodes:
              operator: In
              values:
              - 2
        template:
          metadata:
            labels:
              app.kubernetes.io/name: tfdist
              app.kubernetes.io/instance: cartpole
              app.kubernetes.io/component: chief
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 60
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              seccompProfile:
                type: RuntimeDefault
            containers:
            - name: tensorflow
              image: tfdist
              command:
              - tfdist
              - task
              - /mnt/config/config.yaml
              - "--job"
              - chief
              - "--index"
              - "$(TASK_INDEX)"
              env:
              - name: HOME
                value: /tmp
              - name: TFDIST_HEALTH_PORT
                value: "2223"
              - name: TFDIST_RESCUE_DIRECTORY
                value: /mnt/rescue
              - name: TFDIST_TOKEN
                valueFrom:
                  secretKeyRef:
                    name: tfdist-token
                    key: token
              - name: TASK_INDEX
                valueFrom:
                  fieldRef:
                    fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"
              ports:
              - name: grpc
                containerPort: 2222
              resources:
                requests:
                  cpu: "2"
                  memory: "4Gi"
                limits:
                  cpu: "2"
                  memory: "4Gi"
              volumeMounts:
              - name: config
                mountPath: /mnt/config
              - name: scratch
                mountPath: /tmp
              - name: runs
                mountPath: /mnt/runs
              - name: rescue
                mountPath: /mnt/rescue
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop:
                  - ALL
              startupProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 2
                failureThreshold: 360
              readinessProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 10
                failureThreshold: 12
              livenessProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 10
                failureThreshold: 12
            volumes:
            - name: config
              configMap:
                name: cartpole
            - name: scratch
              emptyDir: {}
            - name: runs
              persistentVolumeClaim:
                claimName: runs-cartpole-volumes-0
            - name: rescue
              persistentVolumeClaim:
                claimName: rescue-cartpole-volumes-0
            subdomain: cartpole
            restartPolicy: Never
  - name: ps
    replicas: 1
    template:
      spec:
        completionMode: Indexed
        completions: 1
        parallelism: 1
        backoffLimitPerIndex: 6
        podFailurePolicy:
          rules:
          - action: Ignore
            onPodConditions:
            - type: DisruptionTarget
              status: "True"
          - action: Ignore
            onExitCodes:
              operator: In
              values:
              - 143
          - action: FailIndex
            onExitCodes:
              operator: In
              values:
              - 2
        template:
          metadata:
            labels:
              app.kubernetes.io/name: tfdist
              app.kubernetes.io/instance: cartpole
              app.kubernetes.io/component: ps
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 60
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              seccompProfile:
                type: RuntimeDefault
            containers:
            - name: tensorflow
              image: tfdist
              command:
              - tfdist
              - task
              - /mnt/config/config.yaml
              - "--job"
              - ps
              - "--index"
              - "$(TASK_INDEX)"
              env:
              - name: HOME
                value: /tmp
              - name: TFDIST_HEALTH_PORT
                value: "2223"
              - name: TFDIST_TOKEN
                valueFrom:
                  secretKeyRef:
                    name: tfdist-token
                    key: token
              - name: TASK_INDEX
                valueFrom:
                  fieldRef:
                    fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"
              ports:
              - name: grpc
                containerPort: 2222
              resources:
                requests:
                  cpu: "1"
                  memory: "4Gi"
                limits:
                  cpu: "1"
                  memory: "4Gi"
              volumeMounts:
              - name: config
                mountPath: /mnt/config
              - name: scratch
                mountPath: /tmp
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop:
                  - ALL
              startupProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 2
                failureThreshold: 360
              readinessProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 10
                failureThreshold: 12
              livenessProbe:
                grpc:
                  port: 2223
                timeoutSeconds: 10
                periodSeconds: 10
                failureThreshold: 12
            volumes:
            - name: config
              configMap:
                name: cartpole
            - name: scratch
              emptyDir: {}
            subdomain: cartpole
            restartPolicy: Never
  - name: worker
    replicas: 1
    template:
      spec:
        completionMode: Indexed
        completions: 2
        parallelism: 2
        backoffLimitPerIndex: 6
        podFailurePolicy:
          rules:
          - action: Ignore
            onPodConditions:
            - type: DisruptionTarget
              status: "True"
          - action: Ignore
            onExitCodes:
              operator: In
              values:
              - 143
          - action: FailIndex
            onExitCodes:
              operator: In
              values:
              - 2
        template:
          metadata:
            labels:
              app.kubernetes.io/name: tfdist
              app.kubernetes.io/instance: cartpole
              app.kubernetes.io/component: worker
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            terminationGracePeriodSeconds: 60
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              seccompProfile:
                type: RuntimeDefault
            containers:
            - name: tensorflow
              image: tfdist
              command:
              - tfdist
              - task
              - /mnt/config/config.yaml
              - "--job"
              - worker
              - "--index"
              - "$(TASK_INDEX)"
              env:
              - name: HOME
                value: /tmp
              - name: TFDIST_TOKEN
                valueFrom:
                  secretKeyRef:
                    name: tfdist-token
                    key: token
              - name: TASK_INDEX
                valueFrom:
                  fieldRef:
                    fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"
              ports:
              - name: grpc
                containerPort: 2222
              resources:
                requests:
                  cpu: "1"
                  memory: "4Gi"
                limits:
                  cpu: "1"
                  memory: "4Gi"
              volumeMounts:
              - name: config
                mountPath: /mnt/config
              - name: scratch
                mountPath: /tmp
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop:
                  - ALL
            volumes:
            - name: config
              configMap:
                name: cartpole
            - name: scratch
              emptyDir: {}
            subdomain: cartpole
            restartPolicy: Never
