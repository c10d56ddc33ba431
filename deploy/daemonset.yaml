apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stepscope-share
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stepscope-share}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stepscope-share}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9835"}
    spec:
      # NVML's pids are the host's.
      hostPID: true
      automountServiceAccountToken: false
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: share
          # Your own image: the stepscope binary on any base with glibc.
          image: stepscope:0.1.0
          command: [stepscope, share]
          args:
            - --by=pod
            - --node=$(NODE)
            - --listen=0.0.0.0:9835
            - --ledger=/var/lib/stepscope
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # NVML for every GPU, with none allocated to this pod.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9835}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            # Only root may open the kubelet's socket. Teams from the environment also need the capabilities
            # SYS_PTRACE and DAC_READ_SEARCH.
            runAsUser: 0
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Only the names in these two are read.
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            - {name: container-names, mountPath: /var/log/containers, readOnly: true}
            - {name: ledger, mountPath: /var/lib/stepscope}
      volumes:
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - {name: pod-names, hostPath: {path: /var/log/pods, type: Directory}}
        - {name: container-names, hostPath: {path: /var/log/containers, type: Directory}}
        - {name: ledger, hostPath: {path: /var/lib/stepscope, type: DirectoryOrCreate}}
