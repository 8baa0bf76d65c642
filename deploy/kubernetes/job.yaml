apiVersion: batch/v1
kind: Job
metadata:
  name: fashion
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 100
  podFailurePolicy: # A pod that is preempted is replaced, and does not count as a failure.
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      # On SIGTERM the program finishes its step and leaves. Allow for the longest step and a checkpoint.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: replica
          image: convoy-example:0.1.0 # Yours, from the Dockerfile's target "example".
          # A replica that has left exits with 0, which must not count as the run's end.
          command:
            - sh
            - -c
            - |
              trap 'kill -TERM "$child"; wait "$child"; exit 143' TERM
              train-fashion --steps 20000 & child=$!
              wait "$child"
          env:
            - {name: CONVOY_LIGHTHOUSE, value: "convoy-lighthouse:29510"}
            - {name: CONVOY_JOB, value: fashion}
            - {name: CONVOY_START_REPLICAS, value: "3"}
            - name: CONVOY_REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - name: CONVOY_TOKEN
              valueFrom:
                secretKeyRef: {name: convoy, key: token}
