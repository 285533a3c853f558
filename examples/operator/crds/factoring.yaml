apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: factorings.example.hpk.io
spec:
  group: example.hpk.io
  scope: Namespaced
  names: {kind: Factoring, plural: factorings}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Number, type: integer, jsonPath: .spec.number}
        - {name: Factors, type: string, jsonPath: .status.factors}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec: {type: object, required: [number], properties: {number: {type: integer}}}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
