# Prunes every run under a prefix once an hour, each by the policy that its trainer recorded. A run without
# one is left alone, with a warning. docs/retention.md gives the rules.
#
# Build the image from the Dockerfile beside this file, and set its name and the URL to your own. Try the
# arguments with --dry-run first. Then:
#
#   kubectl create secret generic s3ckpt-prune --from-env-file=aws.env    # AWS_ACCESS_KEY_ID=... and so on
#   kubectl apply -f prune-cronjob.yaml
#
# Where the pod's service account has a role, name that account in serviceAccountName and leave the secret out.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: s3ckpt-prune
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid # overlapping prunes are safe, but do the same work twice
  startingDeadlineSeconds: 1800
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: 3000 # the next prune finishes what a killed one began
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: prune
              image: your-registry.example/s3ckpt:0.2.0
              command: [s3ckpt, prune, "s3://bucket/runs", --recursive]
              envFrom:
                - secretRef:
                    name: s3ckpt-prune
                    optional: true
              resources:
                requests:
                  cpu: 100m
                  memory: 128Mi
                limits:
                  memory: 512Mi
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
