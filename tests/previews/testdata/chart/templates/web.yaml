apiVersion: v1
kind: Secret
metadata: {name: web}
stringData: {secret: {{ .Values.secret | quote }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - name: web
          image: {{ .Values.image | quote }}
          args: [app]
          env: [{name: SECRET, valueFrom: {secretKeyRef: {name: web, key: secret}}}]
          resources: {requests: {cpu: 20m}}
          readinessProbe: {httpGet: {path: /count, port: 8080}, periodSeconds: 1, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  selector: {app: web}
  ports:
    - {name: http, port: 8080}
    - {name: echo, port: 7777, protocol: UDP}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  maxReplicas: 2
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 200}}}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec:
  {{- if .Values.pem }}
  tls: [{hosts: [{{ .Values.host | quote }}], secretName: web-tls}]
  {{- end }}
  rules:
    - host: {{ .Values.host | quote }}
      http: {paths: [{path: /, pathType: Prefix, backend: {service: {name: web, port: {name: http}}}}]}
{{- if .Values.pem }}
---
apiVersion: v1
kind: Secret
metadata: {name: web-tls}
type: kubernetes.io/tls
stringData: {tls.crt: {{ .Values.pem | quote }}, tls.key: {{ .Values.pem | quote }}}
{{- end }}
