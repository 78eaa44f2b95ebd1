# One run of /data/run.toml. README.md says what it needs. In the run file, give what the workers below have:
#   [cluster]
#   workers = 4
#   memory = "4GB"
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: fipsdask
spec:
  job:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      volumes: &volumes
        - name: data
          persistentVolumeClaim:
            claimName: fipsdask-data
        - name: tls
          secret:
            secretName: fipsdask-tls
            defaultMode: 288 # 0440
      containers:
        - name: job
          image: &image fipsdask:0.4.0
          args: [fipsdask, run, /data/run.toml]
          env:
            # The operator's own value is tcp://, which it leaves out where this is set.
            - &address { name: DASK_SCHEDULER_ADDRESS, value: "tls://fipsdask-scheduler:8786" }
            - &patience { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /tls/tls.key }
          volumeMounts: &mounts
            - { name: data, mountPath: /data }
            - { name: tls, mountPath: /tls, readOnly: true }
          resources:
            requests: { cpu: "1", memory: 4G }
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          securityContext: *user
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=1
                - --memory-limit=4GB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
                - --protocol=tls
                - --tls-ca-file=/tls/tls.crt
                - --tls-cert=/tls/tls.crt
                - --tls-key=/tls/tls.key
              env: [*address, *patience]
              volumeMounts: *mounts
              resources:
                requests: { cpu: "1", memory: 4500M }
                limits: { memory: 4500M } # with room for the nanny
      scheduler:
        spec:
          securityContext: *user
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --port=8786
                - --dashboard-address=127.0.0.1:8787
                - --protocol=tls
                - --tls-ca-file=/tls/tls.crt
                - --tls-cert=/tls/tls.crt
                - --tls-key=/tls/tls.key
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
              volumeMounts: *mounts
              resources:
                requests: { cpu: "1", memory: 2G }
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: fipsdask
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
