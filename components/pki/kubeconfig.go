package pki

import (
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Kubeconfig returns a file with everything inline, whose cluster, user and context all have the given name.
func Kubeconfig(name, server string, serverCA, client *Pair) ([]byte, error) {
	return kubeconfig(name, server, serverCA, &clientcmdapi.AuthInfo{ClientCertificateData: client.CertPEM(), ClientKeyData: KeyPEM(client.Key)})
}

// KubeconfigByFile is like Kubeconfig for a client whose certificate and key are renewed in a file.
func KubeconfigByFile(name, server string, serverCA *Pair, clientFile string) ([]byte, error) {
	return kubeconfig(name, server, serverCA, &clientcmdapi.AuthInfo{ClientCertificate: clientFile, ClientKey: clientFile})
}

func kubeconfig(name, server string, serverCA *Pair, user *clientcmdapi.AuthInfo) ([]byte, error) {
	return clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: server, CertificateAuthorityData: serverCA.CertPEM()}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: user},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
}
