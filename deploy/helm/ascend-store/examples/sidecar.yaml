# For a cluster that forbids host paths: every Pod passes Pod Security `restricted`.
# A node's memory goes with its engine's Pod, so Redis keeps and shares the pages.
# It has never run on a GPU.
mode: sidecar
node:
  memory: 16Gi
backend:
  type: redis
  redis: {memory: 64Gi}

engines:
  qwen:
    replicas: 2
    pod:
      spec:
        # After the engine has ended, the node writes out its pages.
        terminationGracePeriodSeconds: 60
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists}
        containers:
          - name: vllm
            # Yours: vLLM's image, with this project installed.
            image: registry.example/vllm-with-ascend-store:0.36.0
            command: [vllm, serve, Qwen/Qwen3-8B]
            args:
              - --enable-prompt-tokens-details
              - --kv-transfer-config
              - '{"kv_connector": "AscendPoolConnector", "kv_role": "kv_both"}'
            env:
              - {name: HOME, value: /tmp}
              # torch asks for the name of a user that the image does not know.
              - {name: USER, value: vllm}
            ports:
              - {name: http, containerPort: 8000}
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {memory: 32Gi, nvidia.com/gpu: 1}
            securityContext:
              runAsNonRoot: true
              runAsUser: 2000
              runAsGroup: 2000
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
