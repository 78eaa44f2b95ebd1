# Runs the ConfigMap's daskjob.yaml every night, so workers exist only during a run. README.md says what it needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fipsdask-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fipsdask-schedule
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [create] # which Kubernetes cannot limit to one name
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    resourceNames: [fipsdask]
    verbs: [get, list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fipsdask-schedule
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: fipsdask-schedule }
subjects:
  - { kind: ServiceAccount, name: fipsdask-schedule }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: fipsdask
spec:
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid # a Job lasts as long as its run, so no run starts while the last is going
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: fipsdask-schedule
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: { type: RuntimeDefault }
          volumes:
            - { name: run, configMap: { name: fipsdask-run } }
          # The image has no shell, so each step is a container. They run in turn, and stop at the first that fails.
          initContainers:
            - &step
              name: remove-last # and wait until its pods have gone
              image: registry.k8s.io/kubectl:v1.34.3
              args: [delete, daskjob/fipsdask, --ignore-not-found, --cascade=foreground]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: run, mountPath: /config, readOnly: true }
              resources:
                requests: { cpu: 10m, memory: 100M }
            - <<: *step
              name: start
              args: [create, --filename=/config/daskjob.yaml]
            - <<: *step
              name: await-end
              args: [wait, daskjob/fipsdask, "--for=jsonpath={.status.endTime}", --timeout=72h]
          containers:
            - <<: *step
              name: check-success
              args: [wait, daskjob/fipsdask, "--for=jsonpath={.status.jobStatus}=Successful", --timeout=0]
