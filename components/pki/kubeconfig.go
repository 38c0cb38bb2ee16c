package pki

import (
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Kubeconfig describes a file whose one cluster, user and context all have the same name.
type Kubeconfig struct {
	Name     string
	Server   string
	ServerCA *Pair
	// ServerName is checked in the server's certificate in place of Server's host, if it is set.
	ServerName string
	// Client goes into the file. Without it, ClientFile names a certificate and key that are renewed on disk.
	Client     *Pair
	ClientFile string
	// Command, if set, prints a credential in place of either.
	Command []string
}

// Marshal returns the file.
func (k Kubeconfig) Marshal() ([]byte, error) {
	user := &clientcmdapi.AuthInfo{ClientCertificate: k.ClientFile, ClientKey: k.ClientFile}
	if k.Client != nil {
		user = &clientcmdapi.AuthInfo{ClientCertificateData: k.Client.CertPEM(), ClientKeyData: KeyPEM(k.Client.Key)}
	}
	if k.Command != nil {
		user = &clientcmdapi.AuthInfo{Exec: &clientcmdapi.ExecConfig{
			APIVersion: "client.authentication.k8s.io/v1", Command: k.Command[0], Args: k.Command[1:], InteractiveMode: clientcmdapi.IfAvailableExecInteractiveMode,
		}}
	}
	cluster := &clientcmdapi.Cluster{Server: k.Server, TLSServerName: k.ServerName, CertificateAuthorityData: k.ServerCA.CertPEM()}
	return clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{k.Name: cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{k.Name: user},
		Contexts:       map[string]*clientcmdapi.Context{k.Name: {Cluster: k.Name, AuthInfo: k.Name}},
		CurrentContext: k.Name,
	})
}
