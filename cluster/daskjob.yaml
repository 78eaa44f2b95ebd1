# One run of the ConfigMap's run.toml, on workers that share no disk. README.md says what it needs.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: fipsdask
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - &tls { name: tls, secret: { secretName: fipsdask-tls, defaultMode: 288 } } # 0440
        - &cache { name: cache, emptyDir: {} }
        - { name: run, configMap: { name: fipsdask-run } }
      containers:
        - name: job
          image: &image fipsdask:0.4.0
          args: [fipsdask, run, --wait, /config/run.toml] # a killed run's lock takes two minutes to lapse
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          envFrom: &credentials
            - secretRef: { name: fipsdask-s3 }
          env:
            # The operator's own value is tcp://, which it leaves out where this is set.
            - &address { name: DASK_SCHEDULER_ADDRESS, value: "tls://fipsdask-scheduler:8786" }
            - &patience { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /tls/tls.crt }
            - { name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /tls/tls.key }
          volumeMounts:
            - &tls-mount { name: tls, mountPath: /tls, readOnly: true }
            - &cache-mount { name: cache, mountPath: /tmp }
            - { name: run, mountPath: /config, readOnly: true }
          resources:
            requests: { cpu: "1", memory: 4G, ephemeral-storage: 20G }
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          volumes: [*tls, *cache]
          containers:
            - name: worker
              image: *image
              securityContext: *confined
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
              env: [*address, *patience, { name: DASK_FIPSDASK__CACHE_SIZE, value: 16GB }]
              envFrom: *credentials
              volumeMounts: [*tls-mount, *cache-mount]
              resources:
                requests: { cpu: "1", memory: 4500M, ephemeral-storage: 20G }
                limits: { memory: 4500M } # with room for the nanny
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          volumes: [*tls]
          containers:
            - name: scheduler
              image: *image
              securityContext: *confined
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
              volumeMounts: [*tls-mount]
              resources:
                requests: { cpu: "1", memory: 2G }
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: fipsdask
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
